#pragma once

namespace transduct::detail::comm {

/// Throws an Error that says how to get send and receive. This function exists only in a build with
/// TRANSDUCT_COMM=OFF.
[[noreturn]] void fail_as_absent();

}  // namespace transduct::detail::comm
