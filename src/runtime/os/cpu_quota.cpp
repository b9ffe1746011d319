#include "runtime/os/cpu_quota.hpp"

#include <algorithm>
#include <climits>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace transduct::detail::os {
namespace {

using Path = std::filesystem::path;

enum class Version { v1, v2 };

bool lists_cpu(const std::string& names) {
  return (',' + names + ',').find(",cpu,") != std::string::npos;
}

/// The process's group. Each line is "number:controllers:path", and v2's names no controllers.
std::optional<Path> own_group(const std::string& root, Version version) {
  std::ifstream file(root + "/proc/self/cgroup");
  std::string number, controllers, path;
  while (std::getline(file, number, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, path)) {
    if (version == Version::v2 ? controllers.empty() : lists_cpu(controllers)) return path;
  }
  return std::nullopt;
}

/// Where a hierarchy can be read: its group `top` appears as `folder`.
struct Mount {
  Version version;
  std::string top;
  std::string folder;
};

/// Undoes the octal escapes, such as \040 for a space, in a path of mountinfo.
std::string unescaped(std::string path) {
  constexpr int octal = 8, digits = 3;
  for (auto at = path.find('\\'); at != std::string::npos; at = path.find('\\', at + 1)) {
    const long code = std::strtol(path.substr(at + 1, digits).c_str(), nullptr, octal);
    path.replace(at, 1 + digits, 1, static_cast<char>(code));
  }
  return path;
}

/// A line of mountinfo is "id parent device top folder ... - type source options".
std::optional<Mount> mount_of(const std::string& line) {
  std::istringstream fields(line);
  std::string skipped, top, folder, type, options;
  fields >> skipped >> skipped >> skipped >> top >> folder;
  while (fields >> skipped && skipped != "-") {
  }
  fields >> type >> skipped >> options;
  if (type != "cgroup2" && !(type == "cgroup" && lists_cpu(options))) return std::nullopt;
  return Mount{type == "cgroup2" ? Version::v2 : Version::v1, unescaped(top), unescaped(folder)};
}

/// The cores that one group allows, or infinity. For no limit v1 has -1, and v2 has "max".
double cores_of(const Path& group, Version version) {
  double quota = 0, period = 0;
  if (version == Version::v2) {
    std::ifstream(group / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : HUGE_VAL;
}

}  // namespace

std::optional<int> cpu_quota(const std::string& root) {
  double cores = HUGE_VAL;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    const std::optional<Mount> mount = mount_of(line);
    if (!mount) continue;
    const std::optional<Path> group = own_group(root, mount->version);
    if (!group) continue;
    const Path below_top = group->lexically_relative(mount->top);
    if (below_top.empty() || *below_top.begin() == "..") continue;  // It shows other groups.
    // Every group above ours limits it too.
    Path folder = root + mount->folder;
    cores = std::min(cores, cores_of(folder, mount->version));
    for (const Path& name : below_top) {
      folder /= name;
      cores = std::min(cores, cores_of(folder, mount->version));
    }
  }
  if (cores > INT_MAX) return std::nullopt;
  return static_cast<int>(std::ceil(cores));
}

}  // namespace transduct::detail::os
