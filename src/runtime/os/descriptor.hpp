// Owners of file descriptors and of the shared memory behind them.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

namespace transduct::detail::os {

/// Throws an Error that names `call` and errno if `result` is negative, and else returns it.
int checked(int result, const char* call);

/// Says that this process can open no more files, and what its limit is.
std::string out_of_descriptors();

/// An open file. It is closed in the child of a fork: a child that kept a socket open would hide
/// the parent's death from the other end.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number);
  Descriptor(Descriptor&& other) noexcept { *this = std::move(other); }
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    std::swap(generation_, other.generation_);
    return *this;
  }
  ~Descriptor();

  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }

 private:
  int number_ = -1;
  unsigned generation_ = 0;
};

/// A descriptor that only takes up a place, or none if no place is free.
Descriptor placeholder();

/// Ends another thread's `poll`.
class Wakeup {
 public:
  Wakeup();
  int descriptor() const { return file_.get(); }
  void signal() const;
  void clear() const;

 private:
  Descriptor file_;
};

/// A mapped memfd. It has no name to leave behind and does not count against /dev/shm. Its pages
/// are reserved and its size is sealed, so no access to it can raise SIGBUS.
class SharedMemory {
 public:
  /// New zeroed memory.
  explicit SharedMemory(std::size_t bytes);
  /// Another process's memory. Throws unless it is sealed at this size.
  SharedMemory(Descriptor file, std::size_t bytes);
  /// New zeroed memory for this process alone. It has no file, and gets its pages on first use.
  struct Unreserved {};
  SharedMemory(std::size_t bytes, Unreserved);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }
  int descriptor() const { return file_.get(); }

 private:
  Descriptor file_;
  std::size_t size_;
  std::byte* data_;
};

}  // namespace transduct::detail::os
