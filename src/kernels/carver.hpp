#pragma once

#include <cstddef>
#include <cstdint>

namespace transduct::detail {

/// Hands out consecutive arrays of a buffer. From a null buffer it only measures them.
class Carver {
 public:
  explicit Carver(void* memory) : memory_(static_cast<std::byte*>(memory)) {}

  template <class T>
  T* take(std::int64_t count) {
    const std::int64_t offset = used_;
    used_ += count * static_cast<std::int64_t>(sizeof(T));
    return memory_ ? reinterpret_cast<T*>(memory_ + offset) : nullptr;
  }

  /// It takes the same room wherever the buffer starts.
  void* take_aligned(std::int64_t bytes, std::int64_t alignment) {
    const auto start = reinterpret_cast<std::intptr_t>(take<std::byte>(bytes + alignment));
    return reinterpret_cast<void*>((start + alignment - 1) / alignment * alignment);
  }

  std::int64_t used() const { return used_; }

 private:
  std::byte* memory_;
  std::int64_t used_ = 0;
};

}  // namespace transduct::detail
