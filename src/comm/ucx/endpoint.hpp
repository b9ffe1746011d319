#pragma once

#include <optional>
#include <utility>

#include "comm/network/far_ends.hpp"
#include "comm/network/transport.hpp"
#include "comm/ucx/library.hpp"

namespace transduct::detail::comm {

/// The network side of one channel; see FarEnds. Each slot of the outgoing ring, and each ack, is
/// one UCX message. Each free slot of the incoming ring has a UCX receive posted.
///
/// Every payload is staged in its slot. UCX can take back a half-written send only by closing the
/// connection, after which version 1.13 may still read the send's memory.
class UcxEndpoint {
 public:
  UcxEndpoint(ucp_worker_h worker, Channel& channel, UcxRoute route)
      : worker_(worker), channel_(channel), route_(std::move(route)), rings_(channel) {}

  /// Sends and collects whatever is ready, and returns whether anything moved. Unless `flush_acks`,
  /// an ack is held back until it frees several slots.
  bool advance(bool flush_acks) {
    if (failed_) {
      report_departure();
      return false;
    }
    try {
      if (handle_ == nullptr) connect();
      const std::uint64_t before = moves_;
      take_acks();
      send_slots();
      take_slots();
      send_ack(flush_acks);
      report_departure();
      return moves_ != before;
    } catch (const Error& error) {
      failed_ = true;
      channel_.health.break_off(CloseReason::failed, error.what());
      return true;
    }
  }

  /// Drops the connection and the receives that await it. Returns a request, or null.
  void* close() {
    for (void*& request : slot_requests_) cancel(request);
    cancel(ack_receive_);
    if (ack_send_ != nullptr) ucx_.ucp_request_free(ack_send_);
    if (handle_ == nullptr) return nullptr;
    ucp_request_param_t force{};
    force.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    force.flags = UCP_EP_CLOSE_FLAG_FORCE;
    void* request = ucx_.ucp_ep_close_nbx(handle_, &force);
    return UCS_PTR_IS_PTR(request) ? request : nullptr;
  }

 private:
  /// Acks travel under the tag of the slots with this bit flipped.
  static constexpr ucp_tag_t ack_bit = 1;

  /// Returns how many bytes are sent for a slot: from its header to the end of its payload.
  static std::size_t wire_bytes(std::size_t payload) {
    return Slot::payload_offset(payload) + payload - offsetof(Slot, header);
  }

  /// Returns parameters that say that the memory is the host's. UCX then does not ask CUDA, whose
  /// driver may be blocked.
  static ucp_request_param_t for_host_memory() {
    ucp_request_param_t params{};
    params.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    params.memory_type = UCS_MEMORY_TYPE_HOST;
    return params;
  }

  void connect() {
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = reinterpret_cast<const ucp_address_t*>(route_.peer_address.data());
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = {[](void* endpoint, ucp_ep_h, ucs_status_t) {
                            static_cast<UcxEndpoint*>(endpoint)->note_disconnection();
                          },
                          this};
    ucp_ep_h made = nullptr;
    ucx_.check(ucx_.ucp_ep_create(worker_, &params, &made), "ucp_ep_create");
    handle_ = made;
  }

  /// `report_departure` tells the queues later, when all the chunks that did arrive are published.
  void note_disconnection() { disconnected_ = true; }

  /// Starts a send. Returns its request, or null if the send has ended already.
  void* send(const void* data, std::size_t bytes, ucp_tag_t tag) {
    ++moves_;
    if (disconnected_) return nullptr;
    const ucp_request_param_t params = for_host_memory();
    void* request = ucx_.ucp_tag_send_nbx(handle_, data, bytes, tag, &params);
    if (UCS_PTR_IS_ERR(request)) note_disconnection();
    return UCS_PTR_IS_PTR(request) ? request : nullptr;
  }

  /// Posts a receive, and returns its request. UCX refuses a message that is longer than `bytes`.
  void* expect(void* data, std::size_t bytes, ucp_tag_t tag) {
    ucp_request_param_t always_a_request = for_host_memory();
    always_a_request.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    void* request = ucx_.ucp_tag_recv_nbx(worker_, data, bytes, tag, ~0ULL, &always_a_request);
    if (UCS_PTR_IS_ERR(request)) ucx_.check(UCS_PTR_STATUS(request), "ucp_tag_recv_nbx");
    return request;
  }

  /// If a posted receive has ended, frees its request and returns the length of its message.
  std::optional<std::size_t> collect(void*& request) {
    if (request == nullptr) return {};
    ucp_tag_recv_info_t info{};
    const ucs_status_t status = ucx_.ucp_tag_recv_request_test(request, &info);
    if (status == UCS_INPROGRESS) return {};
    ucx_.ucp_request_free(std::exchange(request, nullptr));
    ++moves_;
    if (status == UCS_OK) return info.length;
    if (status == UCS_ERR_MESSAGE_TRUNCATED) fail(ErrorCode::runtime, "corrupt message: too long");
    note_disconnection();
    return {};
  }

  void cancel(void*& request) {
    if (request == nullptr) return;
    ucx_.ucp_request_cancel(worker_, request);
    ucx_.ucp_request_free(std::exchange(request, nullptr));
  }

  void send_slots() {
    // A slot is reused only after its ack, by when UCX has finished with it.
    for (; rings_.outgoing.has_arrived(rings_.sent); ++rings_.sent) {
      const Header& header = rings_.outgoing.slot(rings_.sent).header;
      void* request = send(&header, wire_bytes(header.bytes), route_.peer_key);
      if (request != nullptr) ucx_.ucp_request_free(request);
    }
  }

  void post_receives() {
    Ring& ring = rings_.incoming;
    for (; ring.has_room(expected_); ++expected_) {
      slot_requests_[expected_ % Ring::slots] =
          expect(&ring.slot(expected_).header, wire_bytes(ring.chunk_bytes()), route_.own_key);
    }
  }

  void take_slots() {
    post_receives();
    Ring& ring = rings_.incoming;
    while (const auto length = collect(slot_requests_[ring.passed() % Ring::slots])) {
      if (*length != wire_bytes(ring.slot(ring.passed()).header.bytes)) {
        fail(ErrorCode::runtime, "corrupt header: it does not fit a chunk of ", *length, " bytes");
      }
      rings_.publish_arrival();
    }
  }

  /// Tells the queues that the peer has left, once both its connections have ended: the socket says
  /// why, and UCX has delivered all that it will. If only one ends, the other gets a moment.
  void report_departure() {
    Health& health = channel_.health;
    if (health.departure() != CloseReason::none) return;
    if (disconnected_) health.read_close_reason();
    const bool has_heard = health.heard() != CloseReason::none;
    if (!disconnected_ && !has_heard) return;
    // A lost packet of the socket takes TCP longer to send again than UCX takes to drain its own.
    if (!other_end_) other_end_.emplace(has_heard ? Seconds(0.2) : Seconds(2));
    if ((disconnected_ && has_heard) || other_end_->passed()) {
      health.note_departure(has_heard ? health.heard() : CloseReason::unreachable);
    }
  }

  void send_ack(bool flush_acks) {
    if (ack_send_ != nullptr) {
      if (ucx_.ucp_request_check_status(ack_send_) == UCS_INPROGRESS) return;
      ucx_.ucp_request_free(std::exchange(ack_send_, nullptr));
    }
    if (!rings_.is_ack_due(flush_acks)) return;
    ack_sent_ = rings_.next_ack();
    // The peer may fill only the slots whose receives are posted, and more may be free by now.
    post_receives();
    ack_send_ = send(&ack_sent_, sizeof ack_sent_, route_.peer_key ^ ack_bit);
  }

  void take_acks() {
    while (true) {
      if (ack_receive_ == nullptr) {
        ack_receive_ = expect(&ack_received_, sizeof ack_received_, route_.own_key ^ ack_bit);
      }
      const auto length = collect(ack_receive_);
      if (!length) return;
      if (*length != sizeof ack_received_) fail(ErrorCode::runtime, "corrupt ack: too short");
      rings_.take_ack(ack_received_);
    }
  }

  const Ucx& ucx_ = Ucx::get();
  ucp_worker_h worker_;
  Channel& channel_;
  UcxRoute route_;
  ucp_ep_h handle_ = nullptr;
  bool disconnected_ = false;
  bool failed_ = false;
  std::optional<Deadline> other_end_;  // This runs from the end of one of the two connections.
  std::uint64_t moves_ = 0;

  FarEnds rings_;
  Ack ack_received_;
  void* ack_receive_ = nullptr;

  std::uint64_t expected_ = 0;  // The chunks for which a receive has been posted.
  void* slot_requests_[Ring::slots] = {};
  Ack ack_sent_;
  void* ack_send_ = nullptr;
};

}  // namespace transduct::detail::comm
