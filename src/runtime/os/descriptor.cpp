#include "runtime/os/descriptor.hpp"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <mutex>
#include <system_error>
#include <vector>

#include "runtime/errors/fail.hpp"
#include "runtime/os/fork.hpp"

namespace transduct::detail::os {
namespace {

struct OpenFiles {
  std::mutex mutex;
  std::vector<int> numbers;
};

OpenFiles& open_files() {
  static OpenFiles* const files = [] {
    auto* created = new OpenFiles;  // Never destroyed: descriptors may be closed later.
    static OpenFiles& all = *created;
    pthread_atfork([] { all.mutex.lock(); }, [] { all.mutex.unlock(); },
                   [] {
                     for (const int number : all.numbers) close(number);
                     all.numbers.clear();
                     all.mutex.unlock();
                   });
    return created;
  }();
  return *files;
}

Descriptor sealed_memory(std::size_t bytes) {
  Descriptor file(
      checked(memfd_create("transduct", MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create"));
  int result = 0;
  do {
    result = fallocate(file.get(), 0, 0, static_cast<off_t>(bytes));
  } while (result < 0 && errno == EINTR);
  if (result < 0) {
    fail(ErrorCode::out_of_memory, "no ", bytes,
         " bytes of shared memory to be had: ", std::generic_category().message(errno));
  }
  checked(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), "fcntl");
  return file;
}

std::byte* map(int file, std::size_t bytes, int flags) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | flags, file, 0);
  checked(data == MAP_FAILED ? -1 : 0, "mmap");
  return static_cast<std::byte*>(data);
}

std::byte* map_sealed(int file, std::size_t bytes) {
  struct stat status{};
  const int seals = fcntl(file, F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(file, &status) != 0 ||
      status.st_size != static_cast<off_t>(bytes)) {
    fail(ErrorCode::runtime, "the peer's shared memory is not sealed at ", bytes, " bytes");
  }
  return map(file, bytes, MAP_POPULATE);
}

}  // namespace

int checked(int result, const char* call) {
  if (result >= 0) return result;
  const int error = errno;
  if (error == EMFILE) fail(ErrorCode::runtime, call, " failed: ", out_of_descriptors());
  fail(error == ENOMEM ? ErrorCode::out_of_memory : ErrorCode::runtime, call,
       " failed: ", std::generic_category().message(error));
}

std::string out_of_descriptors() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return "Too many open files: process " + std::to_string(getpid()) +
         " has no file descriptors left of its " + std::to_string(limit.rlim_cur) + " (ulimit -n)";
}

Descriptor placeholder() {
  const int number = eventfd(0, EFD_CLOEXEC);
  return number >= 0 ? Descriptor(number) : Descriptor();
}

Descriptor::Descriptor(int number) : number_(number), generation_(fork_generation()) {
  const std::lock_guard held(open_files().mutex);
  open_files().numbers.push_back(number);
}

Descriptor::~Descriptor() {
  if (number_ < 0 || generation_ != fork_generation()) return;
  const std::lock_guard held(open_files().mutex);
  std::erase(open_files().numbers, number_);
  close(number_);
}

Wakeup::Wakeup() : file_(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")) {}

void Wakeup::signal() const { eventfd_write(file_.get(), 1); }

void Wakeup::clear() const {
  eventfd_t count = 0;
  eventfd_read(file_.get(), &count);
}

SharedMemory::SharedMemory(std::size_t bytes) : SharedMemory(sealed_memory(bytes), bytes) {}

SharedMemory::SharedMemory(Descriptor file, std::size_t bytes)
    : file_(std::move(file)), size_(bytes), data_(map_sealed(file_.get(), bytes)) {}

SharedMemory::SharedMemory(std::size_t bytes, Unreserved)
    : size_(bytes), data_(map(-1, bytes, MAP_ANONYMOUS)) {}

SharedMemory::~SharedMemory() { munmap(data_, size_); }

}  // namespace transduct::detail::os
