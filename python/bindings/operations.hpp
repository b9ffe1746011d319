#pragma once

#include <poll.h>

#include <list>
#include <span>

#include "comm/rendezvous/rendezvous.hpp"
#include "interruption.hpp"
#include "message.hpp"

namespace transduct::python {

/// The class `_core.Operation`: a checked send or receive, with the objects that it needs alive.
struct Operation {
  std::shared_ptr<detail::comm::Transfer> transfer;
  MessageArray array;
  nb::object stream;
};

/// Runs the calls of one engine or matcher without the GIL, and keeps alive the arrays of transfers
/// that outlast their calls. Its methods need the GIL.
class Operations {
 public:
  /// Runs `work`, which may queue `operations`, without the GIL.
  template <class Work>
  void run(std::span<const Operation> operations, const Work& work) {
    ++calls_;
    try {
      const Interruptible interruptible;
      work();
    } catch (const std::exception&) {
      leave(operations);
      throw;
    }
    leave(operations);
  }

  /// Makes the next call let go of every array whose transfer has ended.
  void sweep_next() { sweep_at_ = 0; }

  /// Waits briefly for other threads to return from their calls. Call this after closing: a thread
  /// that is still on its way out of a call would crash if the interpreter ended.
  void let_other_threads_leave() const {
    constexpr int longest_wait_ms = 200;
    for (int waited = 0; waited < longest_wait_ms && calls_ > 0; ++waited) {
      const GilReleased released;
      poll(nullptr, 0, 1);
    }
  }

 private:
  struct Kept {
    std::shared_ptr<detail::comm::Transfer> transfer;
    MessageArray array;
  };

  /// While at most this many arrays are kept, every call looks for all the finished ones.
  static constexpr std::size_t short_list = 64;

  /// Ends a call. It keeps the arrays of the call's pending transfers, and lets go of finished
  /// ones.
  void leave(std::span<const Operation> operations) {
    --calls_;
    for (const Operation& operation : operations) {
      const bool is_pending = operation.transfer->entered && !operation.transfer->done;
      if (is_pending) kept_.push_back({operation.transfer, operation.array});
    }
    // A long list is searched in full only when it has doubled. Finished arrays are destroyed on
    // return, when the list is consistent, because their destructors may run Python code that calls
    // us.
    std::list<Kept> finished;
    const bool sweep = kept_.size() <= short_list || kept_.size() >= sweep_at_;
    for (auto kept = kept_.begin(); kept != kept_.end();) {
      const auto next = std::next(kept);
      if (kept->transfer->done) {
        finished.splice(finished.end(), kept_, kept);
      } else if (!sweep) {
        break;
      }
      kept = next;
    }
    if (sweep) sweep_at_ = 2 * kept_.size();
  }

  std::list<Kept> kept_;
  std::size_t sweep_at_ = 0;
  int calls_ = 0;
};

/// Meets the other ranks through a Python function that gathers a record of bytes from each. See
/// `comm::meet` for `own_name`.
detail::comm::Roster meet_by_gathering(const detail::comm::Settings& settings,
                                       const nb::callable& all_gather,
                                       const std::string& own_name = "");

void bind_matcher(nb::module_& module);

}  // namespace transduct::python
