#pragma once

#include <sstream>

#include "transduct/error.hpp"

namespace transduct::detail {

/// Throws an Error whose message is the parts, streamed one after another.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorCode code, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(code, message.str());
}

/// Fails with `invalid_argument` unless `condition` holds. The parts are evaluated either way.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(ErrorCode::invalid_argument, parts...);
}

}  // namespace transduct::detail
