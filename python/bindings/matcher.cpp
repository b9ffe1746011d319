#include "comm/matching/matcher.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "operations.hpp"

namespace transduct::python {
namespace {

namespace comm = detail::comm;

/// The class `_core.Matcher`. It carries the CPU messages of the torch.distributed backend.
class PythonMatcher {
 public:
  /// Without `own_name` and `token`, the matcher reaches only the ranks of this host.
  PythonMatcher(int rank, int size, double timeout, const nb::callable& all_gather,
                const std::string& own_name, const std::string& token)
      : matcher_(comm::Matcher::create(meet_by_gathering({.rank = rank,
                                                          .size = size,
                                                          .name = "",
                                                          .token = token,
                                                          .timeout = comm::Seconds(timeout)},
                                                         all_gather, own_name))) {}
  PythonMatcher(const PythonMatcher&) = delete;

  ~PythonMatcher() {
    if (!matcher_) return;
    const GilReleased released;
    matcher_->shut(comm::CloseReason::closed);
  }

  std::vector<int> other_hosts() const {
    const auto matcher = usable();
    std::vector<int> ranks;
    for (int rank = 0; rank < matcher->roster().settings.size; ++rank) {
      if (!matcher->roster().same_host(rank)) ranks.push_back(rank);
    }
    return ranks;
  }

  bool reaches_other_host(double seconds) {
    const auto matcher = usable();
    bool reached = false;
    operations_.run({}, [&] { reached = matcher->reaches_other_host(comm::Seconds(seconds)); });
    return reached;
  }

  /// Starts a transfer. A `peer` of None is any source. Returns None if the transfer names its peer
  /// and has succeeded already.
  std::optional<Operation> start(bool sending, const MessageArray& array, nb::handle dtype,
                                 std::optional<int> peer, int tag) {
    detail::require(peer.value_or(0) >= 0, "a rank can't be negative, but is ", peer.value_or(0));
    const auto transfer = std::make_shared<comm::Transfer>(
        message_of(sending, array, dtype, peer.value_or(comm::any_source), tag));
    Operation operation{transfer, array, nb::none()};
    const auto matcher = usable();
    operations_.run({&operation, 1}, [&] { matcher->start(transfer); });
    if (peer && transfer->done && !transfer->failure) return {};
    return operation;
  }

  /// Waits for a transfer, and returns whether it has ended. If the wait is `final` and times out,
  /// or if any wait is interrupted, the transfer is withdrawn, since its caller may have no handle
  /// on it.
  bool wait(const Operation& operation, double seconds, bool final) {
    comm::Transfer& transfer = *operation.transfer;
    const auto matcher = matcher_;
    if (!matcher) {  // Shutting the matcher has ended every transfer.
      if (transfer.failure) transfer.failure->report();
      return true;
    }
    bool done = false;
    operations_.run({}, [&] {
      try {
        done = matcher->wait(transfer, comm::Seconds(seconds));
      } catch (const Interrupted&) {
        matcher->withdraw(transfer, comm::CloseReason::interrupted, "a wait was interrupted");
        throw;
      }
      if (done || !final) return;
      std::ostringstream reason;
      reason << "timed out after " << seconds << " s";
      matcher->withdraw(transfer, comm::CloseReason::timed_out, reason.str());
      done = matcher->wait(transfer, comm::Seconds::zero());
    });
    return done;
  }

  std::vector<std::string> departures() {
    std::vector<std::string> found;
    if (const auto matcher = matcher_) operations_.run({}, [&] { found = matcher->departures(); });
    return found;
  }

  /// Shuts the matcher. The last call that still uses it frees its descriptors and its memory.
  void shut(comm::CloseReason why) {
    const auto matcher = matcher_;
    if (!matcher) return;
    operations_.sweep_next();
    operations_.run({}, [&] { matcher->shut(why); });
    if (matcher_) ending_ = why;
    matcher_.reset();
    operations_.let_other_threads_leave();
  }

 private:
  std::shared_ptr<comm::Matcher> usable() const {
    if (!matcher_) detail::fail(ErrorCode::runtime, comm::reason_for_shutting(ending_));
    return matcher_;
  }

  // This is null once the matcher is shut. The GIL guards the pointer, so a call copies it before
  // it releases the GIL.
  std::shared_ptr<comm::Matcher> matcher_;
  comm::CloseReason ending_ = comm::CloseReason::none;
  Operations operations_;
};

}  // namespace

void bind_matcher(nb::module_& module) {
  using namespace nb::literals;

  nb::class_<PythonMatcher>(module, "Matcher")
      .def(
          nb::init<int, int, double, const nb::callable&, const std::string&, const std::string&>(),
          "rank"_a, "size"_a, "timeout"_a, "all_gather"_a, "own_name"_a = "", "token"_a = "")
      .def("reaches_other_host", &PythonMatcher::reaches_other_host)
      .def("other_hosts", &PythonMatcher::other_hosts)
      .def("start", &PythonMatcher::start, "sending"_a, "array"_a.noconvert(), "dtype"_a.none(),
           "peer"_a.none(), "tag"_a)
      .def("wait", &PythonMatcher::wait)
      .def("departures", &PythonMatcher::departures)
      .def("abort", [](PythonMatcher& self) { self.shut(comm::CloseReason::aborted); })
      .def("close", [](PythonMatcher& self) { self.shut(comm::CloseReason::closed); });
}

}  // namespace transduct::python
