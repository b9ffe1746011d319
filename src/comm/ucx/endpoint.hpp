#pragma once

#include <optional>
#include <utility>

#include "comm/ucx/direct_send.hpp"
#include "comm/ucx/library.hpp"
#include "comm/ucx/network_proxy.hpp"

namespace transduct::detail::comm {

/// The network side of one channel. It takes the peer's place at the far end of both rings:
///
/// - Each slot that is published in the outgoing ring is sent as one UCX message.
/// - Each free slot of the incoming ring has a UCX receive posted, and is published once that ends.
/// - Acks tell the peer's endpoint which slots have been released here, and it then releases the
///   same slots of its outgoing ring. So no chunk is sent before there is room for it.
///
/// The proxy's `worker_mutex_` guards an endpoint.
class Endpoint {
 public:
  /// `direct_type` is the datatype of a DirectSend.
  Endpoint(ucp_worker_h worker, ucp_datatype_t direct_type, Channel& channel,
           NetworkProxy::Route route)
      : worker_(worker),
        direct_type_(direct_type),
        channel_(channel),
        route_(std::move(route)),
        outgoing_(channel.segment.ring(channel.ends.rank, channel.ends.peer)),
        incoming_(channel.segment.ring(channel.ends.peer, channel.ends.rank)) {}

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

  /// How many chunks have arrived at the receiver, and how many it has released. `freed` lets the
  /// sender reuse slots, and `arrived` tells it that a message can't be lost by its leaving.
  struct Ack {
    std::uint64_t arrived = 0;
    std::uint64_t freed = 0;
    friend bool operator==(const Ack&, const Ack&) = default;
  };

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
                            static_cast<Endpoint*>(endpoint)->note_disconnection();
                          },
                          this};
    ucp_ep_h made = nullptr;
    ucx_.check(ucx_.ucp_ep_create(worker_, &params, &made), "ucp_ep_create");
    handle_ = made;
  }

  /// `report_departure` tells the queues later, when all the chunks that did arrive are published.
  void note_disconnection() { disconnected_ = true; }

  /// Starts a send. Returns its request, or null if the send has ended already.
  void* send(const void* data, std::size_t count, ucp_tag_t tag,
             ucp_datatype_t datatype = ucp_dt_make_contig(1)) {
    ++moves_;
    if (disconnected_) return nullptr;
    ucp_request_param_t params = for_host_memory();
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    params.datatype = datatype;
    void* request = ucx_.ucp_tag_send_nbx(handle_, data, count, tag, &params);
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
    for (; outgoing_.has_arrived(sent_); ++sent_) {
      const Header& header = outgoing_.slot(sent_).header;
      const std::size_t bytes = wire_bytes(header.bytes);
      void* request = nullptr;
      if (channel_.direct.has(sent_)) {
        DirectSend& direct = direct_sends_[sent_ % Ring::slots];
        direct = {&channel_, sent_, reinterpret_cast<const std::byte*>(&header),
                  bytes - header.bytes, header.bytes};
        request = send(&direct, 1, route_.peer_key, direct_type_);
      } else {
        request = send(&header, bytes, route_.peer_key);
      }
      if (request != nullptr) ucx_.ucp_request_free(request);
    }
  }

  void take_slots() {
    for (; incoming_.has_room(expected_); ++expected_) {
      slot_requests_[expected_ % Ring::slots] = expect(
          &incoming_.slot(expected_).header, wire_bytes(incoming_.chunk_bytes()), route_.own_key);
    }
    while (const auto length = collect(slot_requests_[incoming_.passed() % Ring::slots])) {
      if (*length != wire_bytes(incoming_.slot(incoming_.passed()).header.bytes)) {
        fail(ErrorCode::runtime, "corrupt header: it does not fit a chunk of ", *length, " bytes");
      }
      incoming_.publish();
      channel_.ends.own_doorbell.ring(channel_.incoming.doorbell_bit());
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
    if ((disconnected_ && has_heard) || other_end_->passed()) health.note_disconnection();
  }

  void send_ack(bool flush_acks) {
    if (ack_send_ != nullptr) {
      if (ucx_.ucp_request_check_status(ack_send_) == UCS_INPROGRESS) return;
      ucx_.ucp_request_free(std::exchange(ack_send_, nullptr));
    }
    const Ack now{incoming_.passed(), expected_ - Ring::slots};
    constexpr std::uint64_t worth_a_packet = Ring::slots / 4;
    if (now == ack_sent_ || (!flush_acks && now.freed < ack_sent_.freed + worth_a_packet)) return;
    ack_sent_ = now;
    ack_send_ = send(&ack_sent_, sizeof ack_sent_, route_.peer_key ^ ack_bit);
  }

  void take_acks() {
    while (true) {
      if (ack_receive_ == nullptr) {
        ack_receive_ = expect(&ack_received_, sizeof ack_received_, route_.own_key ^ ack_bit);
      }
      const auto length = collect(ack_receive_);
      if (!length) return;
      if (*length != sizeof ack_received_ || ack_received_.arrived > sent_ ||
          ack_received_.freed > ack_received_.arrived) {
        fail(ErrorCode::runtime, "corrupt ring: ", ack_received_.freed, " slots freed of ", sent_,
             " sent");
      }
      channel_.delivered = ack_received_.arrived;
      while (outgoing_.passed() < ack_received_.freed) outgoing_.release();
      channel_.ends.own_doorbell.ring(channel_.outgoing.doorbell_bit());
    }
  }

  const Ucx& ucx_ = Ucx::get();
  ucp_worker_h worker_;
  ucp_datatype_t direct_type_;
  Channel& channel_;
  NetworkProxy::Route route_;
  ucp_ep_h handle_ = nullptr;
  bool disconnected_ = false;
  bool failed_ = false;
  std::optional<Deadline> other_end_;  // This runs from the end of one of the two connections.
  std::uint64_t moves_ = 0;

  Ring outgoing_;
  std::uint64_t sent_ = 0;
  DirectSend direct_sends_[Ring::slots];
  Ack ack_received_;
  void* ack_receive_ = nullptr;

  Ring incoming_;
  std::uint64_t expected_ = 0;  // The chunks for which a receive has been posted.
  void* slot_requests_[Ring::slots] = {};
  Ack ack_sent_;
  void* ack_send_ = nullptr;
};

}  // namespace transduct::detail::comm
