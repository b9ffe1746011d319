// What the runtime reads from the system's files, on trees that the tests lay out.
#include <dlfcn.h>
#include <unistd.h>

#include <fstream>

#include "expect_error.hpp"
#include "runtime/os/cpu_quota.hpp"
#include "runtime/os/nvidia_library.hpp"

namespace {

namespace fs = std::filesystem;
namespace os = transduct::detail::os;

struct FileTree : testing::Test {
  const fs::path root = fs::temp_directory_path() / ("transduct-" + std::to_string(getpid()));

  void TearDown() override { fs::remove_all(root); }

  fs::path place(const std::string& path) const {
    fs::create_directories((root / path).parent_path());
    return root / path;
  }
  void write(const std::string& path, const std::string& text) const {
    std::ofstream(place(path)) << text << '\n';
  }
};

}  // namespace

TEST_F(FileTree, QuotaOfCgroupV2IsTheLeastOnTheWayUp) {
  EXPECT_EQ(os::cpu_quota(root), std::nullopt);
  write("proc/self/mountinfo",
        "24 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        "30 24 0:26 / /sys/fs/c\\040group rw shared:4 - cgroup2 cgroup2 rw,nsdelegate");
  write("proc/self/cgroup", "0::/pods/a:b");
  write("sys/fs/c group/pods/a:b/cpu.max", "max 100000");
  EXPECT_EQ(os::cpu_quota(root), std::nullopt);
  write("sys/fs/c group/pods/a:b/cpu.max", "800000 100000");
  EXPECT_EQ(os::cpu_quota(root), 8);
  write("sys/fs/c group/pods/cpu.max", "150000 100000");
  EXPECT_EQ(os::cpu_quota(root), 2);

  // In a container with a namespace of its own, its group is the top.
  write("proc/self/cgroup", "0::/");
  write("sys/fs/c group/cpu.max", "10000 100000");
  EXPECT_EQ(os::cpu_quota(root), 1);
}

TEST_F(FileTree, QuotaOfCgroupV1IsFoundWhereAContainerMountsItsOwnGroup) {
  write("proc/self/mountinfo",
        "39 36 0:35 /docker/1f /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
        "37 36 0:33 /docker/1f /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
        "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw");
  write("proc/self/cgroup", "3:cpuset:/other\n2:cpu,cpuacct:/docker/1f\n0::/");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "50000");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(os::cpu_quota(root), std::nullopt);
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "100000");
  EXPECT_EQ(os::cpu_quota(root), 2);
  write("proc/self/cgroup", "2:cpu,cpuacct:/docker/2e");
  EXPECT_EQ(os::cpu_quota(root), std::nullopt);
}

TEST_F(FileTree, NvidiasLibraryComesFromTheProcessAndElseFromAWheel) {
  const auto install = [&](const std::string& path) {
    fs::copy_file(PLANTED_LIBRARY, place(path));
  };
  const auto loaded_from = [](const char* name, const std::vector<int>& versions) {
    Dl_info info{};
    dladdr(dlsym(os::load_nvidia_library(name, versions, "a test"), "planted"), &info);
    return fs::path(info.dli_fname);
  };
  os::set_package_folders({root / "empty", root / "site"});
  EXPECT_TRUE(fails_with(transduct::ErrorCode::unsupported, {"a test needs libplanted.so.13"},
                         [&] { loaded_from("planted", {13, 12}); }));
  install("site/nvidia/cu13/lib/libshared.so.13");
  install("site/nvidia/planted/lib/libplanted.so.12");
  EXPECT_EQ(loaded_from("planted", {13, 12}), root / "site/nvidia/planted/lib/libplanted.so.12");
  EXPECT_EQ(loaded_from("shared", {13, 12}), root / "site/nvidia/cu13/lib/libshared.so.13");
  install("site/nvidia/cu13/lib/libplanted.so.13");
  EXPECT_EQ(loaded_from("planted", {13, 12}), root / "site/nvidia/planted/lib/libplanted.so.12");
  // The loader's path has glibc's libanl.so.1, which comes before a wheel of another version.
  install("site/nvidia/anl/lib/libanl.so.2");
  EXPECT_EQ(dlsym(os::load_nvidia_library("anl", {1, 2}, "a test"), "planted"), nullptr);
  os::set_package_folders({});
}
