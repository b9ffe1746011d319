// Finding a library of the CUDA toolkit, which may have come in one of NVIDIA's Python wheels.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace transduct::detail::os {

/// Names the folders, such as site-packages, that may hold the wheels' `nvidia` package.
/// Call it once, before any library is loaded.
void set_package_folders(std::vector<std::filesystem::path> folders);

/// A handle for `dlsym` on lib`name`.so, in one of the major `versions`, the earliest preferred.
/// It takes a copy that the process has loaded, else for each version a wheel's or one on the
/// loader's path. If there is none, it throws an Error that says that `user` needs it.
void* load_nvidia_library(const std::string& name, const std::vector<int>& versions,
                          const std::string& user);

}  // namespace transduct::detail::os
