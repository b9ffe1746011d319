#pragma once

#include <pthread.h>

#include <atomic>

namespace transduct::detail::os {

/// A number that changes in the child of a fork, where the parent's threads do not exist.
inline unsigned fork_generation() {
  static std::atomic<unsigned> generation{0};
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { generation.fetch_add(1, std::memory_order_relaxed); });
  return generation.load(std::memory_order_relaxed);
}

}  // namespace transduct::detail::os
