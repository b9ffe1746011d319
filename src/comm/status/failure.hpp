// The failure of a queued transfer can reach the user in several ways: by its stream's
// `synchronize`, by `check`, or by the next call. They share one Failure, so that it is reported
// once.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/backend.hpp"
#include "transduct/error.hpp"

namespace transduct::detail::comm {

struct Failure {
  std::string message;
  std::atomic<bool> reported{false};

  [[noreturn]] void report() {
    reported = true;
    throw Error(ErrorCode::runtime, message);
  }
};

/// The exception that a failed transfer leaves with its stream. The stream may never be
/// synchronised, so the failure counts as reported only once somebody reads `what()`.
class QueuedError final : public Error, public SharedFailure {
 public:
  explicit QueuedError(std::shared_ptr<Failure> failure)
      : Error(ErrorCode::runtime, failure->message),
        SharedFailure{{failure, &failure->reported}},
        failure_(std::move(failure)) {}

  const char* what() const noexcept override {
    failure_->reported = true;
    return Error::what();
  }

 private:
  std::shared_ptr<Failure> failure_;
};

/// Collects a communicator's failures until its next call.
class FailureLog {
 public:
  void add(std::shared_ptr<Failure> failure) {
    const std::lock_guard held(mutex_);
    failures_.push_back(std::move(failure));
    any_ = true;
  }

  /// Throws one Error for all the failures that have not been reported, so that none hides behind
  /// another.
  void report() {
    if (!any_) return;
    std::vector<std::shared_ptr<Failure>> failures;
    {
      const std::lock_guard held(mutex_);
      failures.swap(failures_);
      any_ = false;
    }
    std::vector<std::string> named;
    std::size_t others = 0;
    for (const auto& failure : failures) {
      if (failure->reported.exchange(true)) continue;
      if (named.size() < most_named && std::ranges::find(named, failure->message) == named.end()) {
        named.push_back(failure->message);
      } else {
        ++others;
      }
    }
    if (named.empty()) return;
    std::string message = named[0];
    for (std::size_t i = 1; i < named.size(); ++i) message.append("\nand ").append(named[i]);
    if (others > 0) message.append("\nand ").append(std::to_string(others)).append(" more");
    throw Error(ErrorCode::runtime, message);
  }

 private:
  static constexpr std::size_t most_named = 8;

  std::atomic<bool> any_{false};
  std::mutex mutex_;
  std::vector<std::shared_ptr<Failure>> failures_;
};

}  // namespace transduct::detail::comm
