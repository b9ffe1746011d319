#include "comm/ucx/network_proxy.hpp"

#include <poll.h>

#include <list>
#include <thread>

#include "comm/system/os.hpp"
#include "comm/ucx/config.hpp"
#include "comm/ucx/endpoint.hpp"

namespace transduct::detail::comm {
namespace {

/// Owns the datatype of a DirectSend.
struct DirectType {
  DirectType() {
    ucx.check(ucx.ucp_dt_create_generic(&DirectSend::callbacks(), nullptr, &handle),
              "ucp_dt_create_generic");
  }
  DirectType(const DirectType&) = delete;
  ~DirectType() { ucx.ucp_dt_destroy(handle); }

  const Ucx& ucx = Ucx::get();
  ucp_datatype_t handle = 0;
};

/// One UCX worker, an Endpoint for each channel to another host, and the thread that advances them.
class UcxProxy final : public NetworkProxy {
 public:
  explicit UcxProxy(const Address& local) : config_(local) {
    make_context();
    ucp_worker_params_t params{};
    params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    ucp_worker_h worker = nullptr;
    ucx_.check(ucx_.ucp_worker_create(context_.get(), &params, &worker), "ucp_worker_create");
    worker_.reset(worker);
    ucx_.check(ucx_.ucp_worker_get_efd(worker, &events_), "ucp_worker_get_efd");

    ucp_address_t* address = nullptr;
    std::size_t length = 0;
    ucx_.check(ucx_.ucp_worker_get_address(worker, &address, &length), "ucp_worker_get_address");
    address_.assign(reinterpret_cast<const char*>(address), length);
    ucx_.ucp_worker_release_address(worker, address);
    thread_ = std::thread([this] { run(); });
  }

  ~UcxProxy() override { UcxProxy::stop(); }

  const std::string& address() const override { return address_; }
  const std::string& segment_sizes() const override { return config_.segment_sizes(); }
  Doorbell doorbell() override { return Doorbell(&doorbell_words_, &wakeup_); }

  void attach_endpoint(Channel& channel, Route route) override {
    const std::lock_guard held(mutex_);
    new_endpoints_.emplace_back(worker_.get(), direct_type_.handle, channel, std::move(route));
    wakeup_.signal();
  }

  bool progress(bool flush_acks) override {
    if (!caller_progressed_.load(std::memory_order_relaxed)) caller_progressed_ = true;
    std::unique_lock held(worker_mutex_, std::try_to_lock);
    if (!held && flush_acks) held.lock();
    return held && !stopping_ && advance(flush_acks);
  }

  void resume_thread() override {
    if (caller_progressed_.exchange(false) || paused_) wakeup_.signal();
  }

  // RDMA reads staged chunks without a copy, which it can't do for a generic datatype.
  bool sends_directly() const override { return config_.uses_tcp(); }

  void stop() override {
    if (!thread_.joinable()) return;
    stopping_ = true;
    wakeup_.signal();
    thread_.join();
    worker_.reset();
    context_.reset();
  }

 private:
  void make_context() {
    ucp_params_t params{};
    params.field_mask = UCP_PARAM_FIELD_FEATURES;
    params.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
    ucp_context_h context = nullptr;
    ucx_.check(
        ucx_.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config_.get(), &context),
        "ucp_init");
    context_.reset(context);
  }

  /// The caller holds `worker_mutex_`.
  bool advance(bool flush_acks) {
    {
      const std::lock_guard held(mutex_);
      endpoints_.splice(endpoints_.end(), new_endpoints_);
    }
    // The endpoints advance once before UCX polls its sockets, so that a send does not wait for
    // that poll.
    bool moved = false;
    for (Endpoint& endpoint : endpoints_) moved |= endpoint.advance(flush_acks);
    if (ucx_.ucp_worker_progress(worker_.get()) == 0) return moved;
    for (Endpoint& endpoint : endpoints_) endpoint.advance(flush_acks);
    return true;
  }

  /// The proxy's thread.
  void run() {
    for (Backoff backoff; !stopping_;) {
      if (caller_progressed_.exchange(false)) {
        pause_for_callers();
        backoff.reset();
      } else if (std::unique_lock held(worker_mutex_); advance(/*flush_acks=*/true)) {
        backoff.reset();
      } else {
        held.unlock();
        if (!backoff.spin()) sleep_until_traffic();
      }
    }
    const std::lock_guard held(worker_mutex_);
    close_endpoints();
  }

  /// Leaves the work to the callers of `progress` for a moment, and then sends the acks that they
  /// held back.
  void pause_for_callers() {
    constexpr int pause_ms = 1;
    paused_ = true;
    pollfd watched{wakeup_.descriptor(), POLLIN, 0};
    if (poll(&watched, 1, pause_ms) > 0) wakeup_.clear();
    paused_ = false;
    const std::unique_lock held(worker_mutex_, std::try_to_lock);
    if (held) advance(/*flush_acks=*/true);
  }

  void sleep_until_traffic() {
    doorbell().arm(Doorbell::everything);
    {
      const std::lock_guard held(worker_mutex_);
      if (advance(/*flush_acks=*/true) || ucx_.ucp_worker_arm(worker_.get()) == UCS_ERR_BUSY)
        return;
    }
    pollfd watched[] = {{events_, POLLIN, 0}, {wakeup_.descriptor(), POLLIN, 0}};
    poll(watched, std::size(watched), static_cast<int>(longest_sleep.count()));
    wakeup_.clear();
  }

  void close_endpoints() {
    constexpr Seconds longest_wait(1);  // A peer that is gone must not hold up closing.
    const Deadline deadline(longest_wait);
    // Whatever is in flight is taken in first, since UCX warns of a message that no receive has
    // taken.
    while (advance(/*flush_acks=*/true) && !deadline.passed()) {
    }
    for (Endpoint& endpoint : endpoints_) {
      void* request = endpoint.close();
      if (request == nullptr) continue;
      while (ucx_.ucp_request_check_status(request) == UCS_INPROGRESS && !deadline.passed()) {
        ucx_.ucp_worker_progress(worker_.get());
      }
      ucx_.ucp_request_free(request);
    }
  }

  const Ucx& ucx_ = Ucx::get();
  const DirectType direct_type_;
  const UcxConfig config_;
  std::mutex worker_mutex_;  // Guards the worker and `endpoints_`.
  std::mutex mutex_;
  std::list<Endpoint> new_endpoints_;  // `mutex_` guards this list.
  // The endpoints outlive the worker, whose callbacks point at them.
  std::list<Endpoint> endpoints_;
  std::unique_ptr<ucp_context, void (*)(ucp_context_h)> context_{nullptr, ucx_.ucp_cleanup};
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_{nullptr, ucx_.ucp_worker_destroy};
  int events_ = -1;
  std::string address_;
  Doorbell::Words doorbell_words_{};
  Wakeup wakeup_;
  std::atomic<bool> caller_progressed_{false};
  std::atomic<bool> paused_{false};
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace

std::unique_ptr<NetworkProxy> NetworkProxy::start(const Address& local) {
  return std::make_unique<UcxProxy>(local);
}

}  // namespace transduct::detail::comm
