// The transport between hosts for users who name devices in UCX_NET_DEVICES, as RDMA needs.
#include "comm/network/transport.hpp"

#include <list>

#include "comm/ucx/config.hpp"
#include "comm/ucx/endpoint.hpp"

namespace transduct::detail::comm {
namespace {

/// One UCX worker, and an endpoint for each channel.
class UcxTransport final : public NetworkTransport {
 public:
  UcxTransport() {
    make_context();
    ucp_worker_params_t params{};
    params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    ucp_worker_h worker = nullptr;
    ucx_.check(ucx_.ucp_worker_create(context_.get(), &params, &worker), "ucp_worker_create");
    worker_.reset(worker);
    ucx_.check(ucx_.ucp_worker_get_efd(worker, &events_), "ucp_worker_get_efd");
  }

  Description describe() const override {
    ucp_address_t* address = nullptr;
    std::size_t length = 0;
    ucx_.check(ucx_.ucp_worker_get_address(worker_.get(), &address, &length),
               "ucp_worker_get_address");
    Description description{
        false, {reinterpret_cast<const char*>(address), length}, config_.segment_sizes()};
    ucx_.ucp_worker_release_address(worker_.get(), address);
    return description;
  }

  void attach(Channel& channel, UcxRoute route) override {
    endpoints_.emplace_back(worker_.get(), channel, std::move(route));
  }

  bool advance(bool flush_acks) override {
    // The endpoints advance once before UCX polls its devices, so that a send does not wait for
    // that poll.
    bool moved = false;
    for (UcxEndpoint& endpoint : endpoints_) moved |= endpoint.advance(flush_acks);
    if (ucx_.ucp_worker_progress(worker_.get()) == 0) return moved;
    for (UcxEndpoint& endpoint : endpoints_) endpoint.advance(flush_acks);
    return true;
  }

  bool prepare_to_sleep(std::vector<pollfd>& watched) override {
    watched.push_back({events_, POLLIN, 0});
    return ucx_.ucp_worker_arm(worker_.get()) != UCS_ERR_BUSY;
  }

  void close(const Deadline& deadline) override {
    // Whatever is in flight is taken in first, since UCX warns of a message that no receive has
    // taken.
    while (advance(/*flush_acks=*/true) && !deadline.passed()) {
    }
    for (UcxEndpoint& endpoint : endpoints_) {
      void* request = endpoint.close();
      if (request == nullptr) continue;
      while (ucx_.ucp_request_check_status(request) == UCS_INPROGRESS && !deadline.passed()) {
        ucx_.ucp_worker_progress(worker_.get());
      }
      ucx_.ucp_request_free(request);
    }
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

  const Ucx& ucx_ = Ucx::get();
  const UcxConfig config_;
  // The endpoints outlive the worker, whose callbacks point at them.
  std::list<UcxEndpoint> endpoints_;
  std::unique_ptr<ucp_context, void (*)(ucp_context_h)> context_{nullptr, ucx_.ucp_cleanup};
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_{nullptr, ucx_.ucp_worker_destroy};
  int events_ = -1;
};

}  // namespace

std::unique_ptr<NetworkTransport> make_ucx_transport() { return std::make_unique<UcxTransport>(); }

}  // namespace transduct::detail::comm
