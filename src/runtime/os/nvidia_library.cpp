#include "runtime/os/nvidia_library.hpp"

#include <dlfcn.h>

#include "runtime/errors/fail.hpp"

namespace transduct::detail::os {
namespace {

std::vector<std::filesystem::path>& package_folders() {
  static auto& never_destroyed = *new std::vector<std::filesystem::path>;
  return never_destroyed;
}

std::string file_name(const std::string& name, int version) {
  return "lib" + name + ".so." + std::to_string(version);
}

/// The copies in wheels. From toolkit 13 these share a folder; before it each library has its own.
std::vector<std::filesystem::path> copies_in_wheels(const std::string& name, int version) {
  std::vector<std::filesystem::path> copies;
  for (const std::filesystem::path& folder : package_folders()) {
    for (const std::string& part : {"cu" + std::to_string(version), name}) {
      const std::filesystem::path path =
          folder / "nvidia" / part / "lib" / file_name(name, version);
      std::error_code unreadable;
      if (std::filesystem::exists(path, unreadable)) copies.push_back(path);
    }
  }
  return copies;
}

}  // namespace

void set_package_folders(std::vector<std::filesystem::path> folders) {
  package_folders() = std::move(folders);
}

void* load_nvidia_library(const std::string& name, const std::vector<int>& versions,
                          const std::string& user) {
  constexpr int mode = RTLD_NOW | RTLD_LOCAL;
  for (const int version : versions) {
    if (void* loaded = dlopen(file_name(name, version).c_str(), mode | RTLD_NOLOAD)) return loaded;
  }
  // A wheel's copy comes before the system's, since a framework that is imported later gets
  // whichever has been loaded, and was tested with the wheel's. Both come before another version,
  // which the driver may be too old for.
  std::vector<std::string> candidates;
  for (const int version : versions) {
    for (const auto& path : copies_in_wheels(name, version)) candidates.push_back(path);
    candidates.push_back(file_name(name, version));
  }
  std::string reasons;
  for (const std::string& candidate : candidates) {
    if (void* library = dlopen(candidate.c_str(), mode)) return library;
    reasons.append("\n").append(dlerror());
  }
  fail(ErrorCode::unsupported, user, " needs ", file_name(name, versions.front()),
       ": install NVIDIA's wheel of it, or put its folder in LD_LIBRARY_PATH", reasons);
}

}  // namespace transduct::detail::os
