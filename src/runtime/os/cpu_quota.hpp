#pragma once

#include <optional>
#include <string>

namespace transduct::detail::os {

/// The CPU time that this process's control groups allow it, in cores and rounded up, if they limit
/// it. This is a container's CPU limit. It reads cgroup v1 and v2, with `root` before every path.
std::optional<int> cpu_quota(const std::string& root = "");

}  // namespace transduct::detail::os
