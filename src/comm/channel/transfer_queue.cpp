#include "comm/channel/transfer_queue.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

namespace transduct::detail::comm {
namespace {

std::string describe(const Header& header, bool with_memory) {
  return std::to_string(header.count) + ' ' + elements[header.element].name + " with tag " +
         std::to_string(header.tag) +
         (!with_memory            ? ""
          : header.on_device != 0 ? " in CUDA memory"
                                  : " in host memory");
}

void prefetch_for_writing(const void* line) {
#ifdef __x86_64__
  // The builtin would fetch the line only for reading.
  asm("prefetchw %0" : : "m"(*static_cast<const char*>(line)));
#else
  __builtin_prefetch(line, /*for writing*/ 1);
#endif
}

}  // namespace

std::string describe_mismatch(const Header& sent, const Header& expected) {
  const bool with_memory = sent.on_device != expected.on_device;
  return "mismatch: " + describe(sent, with_memory) + " sent, but " +
         describe(expected, with_memory) + " expected; the message is dropped";
}

TransferQueue::TransferQueue(bool sending, Ring ring, const Ends& ends, Health& health,
                             DirectPayloads* direct)
    : sending_(sending),
      ends_(ends),
      own_bit_(doorbell_bits::of_queue(ends.peer, sending)),
      peer_bit_(doorbell_bits::of_queue(ends.rank, !sending)),
      health_(health),
      direct_(direct),
      ring_(ring) {}

void TransferQueue::push(Transfer& transfer) {
  if (transfer.in_background) ++in_background_;
  if (transfer.log != nullptr) ++queued_;
  transfer.next = pushed_.load(std::memory_order_relaxed);
  while (!pushed_.compare_exchange_weak(transfer.next, &transfer)) {
  }
  // The thread that broke the channel may have emptied the queue before this push, and would then
  // never fail this transfer.
  if (health_.is_broken()) inspect();
}

void TransferQueue::push_and_advance(Transfer& transfer) {
  transfer.only_waiter = std::this_thread::get_id();
  if (std::unique_lock held(mutex_, std::try_to_lock); held) {
    adopt_pushed();
    append(transfer, transfer);
    advance_locked();
  } else {
    push(transfer);
  }
  if (ends_.proxy != nullptr) ends_.proxy->progress(/*flush_acks=*/false);
}

void TransferQueue::prefetch(std::uint64_t message_bytes) const {
  const std::uint64_t chunk = next_chunk_.load(std::memory_order_relaxed);
  const auto fetch = [&](const void* line) {
    if (sending_) return prefetch_for_writing(line);
    __builtin_prefetch(line);
  };
  if (sending_) ends_.peer_doorbell.prefetch();
  fetch(&ring_.slot(chunk));
  constexpr std::size_t most_bytes = 4 * cache_line;  // A longer copy overlaps its own misses.
  if (message_bytes <= sizeof(Slot::short_payload) || message_bytes > most_bytes) return;
  const std::byte* const payload = ring_.memory() + ring_.offset_of_payload(chunk, message_bytes);
  for (std::size_t at = 0; at < message_bytes; at += cache_line) fetch(payload + at);
}

/// Guesses, without the lock, whether `advance_locked` would find anything to do.
bool TransferQueue::may_move() const {
  if (pushed_.load(std::memory_order_relaxed) != nullptr) return true;
  const Need need = need_.load(std::memory_order_acquire);
  if (need != Need::next_slot) return need == Need::other;
  const std::uint64_t chunk = next_chunk_.load(std::memory_order_relaxed);
  return ring_.slot(chunk).sequence.load(std::memory_order_relaxed) != Ring::sequence_before(chunk);
}

bool TransferQueue::advance() {
  bool moved = false;
  if (may_move()) {
    const std::unique_lock held(mutex_, std::try_to_lock);
    moved = held && advance_locked();
  }
  if (ends_.proxy != nullptr) moved |= ends_.proxy->progress(/*flush_acks=*/false);
  return moved;
}

TransferQueue::Inspection TransferQueue::inspect(bool count_unreached) {
  if (ends_.proxy != nullptr) ends_.proxy->resume_thread();
  const std::lock_guard held(mutex_);
  if (advance_locked()) return {.moved = true};
  if (first_ == nullptr) return {};
  watch(count_unreached);
  if (health_.is_broken()) return {.moved = advance_locked()};
  return {.needs_polling = first_->fence && (!cursor_.ready || started_ != ring_.passed())};
}

std::uint64_t TransferQueue::published() {
  const std::lock_guard held(mutex_);
  return ring_.passed();
}

bool TransferQueue::is_drained() {
  const std::lock_guard held(mutex_);
  return ring_.freed() == ring_.passed();
}

/// Moves the transfers that `push` has added, without the lock, to the end of the queue.
void TransferQueue::adopt_pushed() {
  if (pushed_.load() == nullptr) return;
  Transfer* const newest = pushed_.exchange(nullptr);
  // The pushed list is newest first, so it is reversed before it joins the queue.
  Transfer* oldest = nullptr;
  for (Transfer* transfer = newest; transfer != nullptr;) {
    Transfer* const older = transfer->next;
    transfer->next = oldest;
    oldest = transfer;
    transfer = older;
  }
  append(*oldest, *newest);
}

void TransferQueue::append(Transfer& oldest, Transfer& newest) {
  if (first_ == nullptr) {
    first_ = &oldest;
  } else {
    last_->next = &oldest;
  }
  last_ = &newest;
}

[[gnu::flatten]] bool TransferQueue::advance_locked() {
  adopt_pushed();
  const bool moved = move_queue();
  Need need = Need::nothing;
  if (first_ != nullptr) {
    const bool awaits_chunk = !sending_ && cursor_.ready && started_ == ring_.passed();
    need = awaits_chunk ? Need::next_slot : Need::other;
  }
  next_chunk_.store(started_, std::memory_order_relaxed);
  need_.store(need, std::memory_order_release);
  return moved;
}

/// Moves and ends transfers from the front of the queue. Returns whether anything changed.
bool TransferQueue::move_queue() {
  if (first_ == nullptr) return false;
  const Transfer* const first = first_;
  const auto position = [&] { return std::tuple(started_, ring_.passed(), unread_); };
  const auto before = position();
  // With a proxy, one chunk is sent at a time, so that the proxy reads a staged chunk while it is
  // still in cache.
  const std::uint64_t limit = started_ + (sending_ && ends_.proxy != nullptr ? 1 : Ring::slots);
  try {
    while (first_ != nullptr && !health_.is_broken() && move(*first_, limit)) {
      if (cursor_.abandoned) {
        abandon(health_.describe_departure());
      } else if (cursor_.mismatched) {
        finish(describe_mismatch(cursor_.header(), header_of(first_->message)));
      } else {
        finish();
      }
    }
  } catch (const Error& error) {
    health_.break_off(CloseReason::failed, error.what());
  }
  if (health_.is_broken()) {
    while (first_ != nullptr) abandon(health_.reason());
  } else if (position() == before && first_ == first) {
    return false;
  }
  stalled_since_.reset();
  return true;
}

/// Moves the chunks of the first transfer, but none whose number is `limit` or more. Returns
/// whether the transfer has ended.
bool TransferQueue::move(Transfer& transfer, std::uint64_t limit) {
  cursor_.ready = cursor_.ready || transfer.is_ready();
  if (!cursor_.ready) return false;
  pass_copied_chunks();
  while (!cursor_.begun || cursor_.offset < cursor_.total) {
    if (started_ == limit) return false;
    // The departure is read before the ring, so that no chunk which the peer published before it
    // left is missed.
    const bool departed = health_.departure() != CloseReason::none;
    const bool available =
        sending_ ? ring_.has_room(started_, transfer.narrow) : ring_.has_arrived(started_);
    if (departed && (sending_ || !available)) {
      cursor_.abandoned = true;
      return true;
    }
    if (!available) return false;
    if (!cursor_.begun) begin(transfer);
    start_chunk(transfer);
    pass_copied_chunks();
  }
  return started_ == ring_.passed() && !awaits_direct_payloads();
}

/// Whether a send, all of whose chunks are published, must wait for the proxy to read its array.
bool TransferQueue::awaits_direct_payloads() {
  if (direct_ == nullptr) return false;
  unread_ = direct_->unread();
  if (unread_ == 0) return false;
  if (health_.departure() == CloseReason::none) return true;
  // The send ends as it would have if its chunks had been staged from the start.
  direct_->stage_unread();
  return false;
}

Header TransferQueue::header_of(const Message& message) const {
  const bool on_device = message.device != nullptr && route_.staging != nullptr;
  return {.count = message.count,
          .tag = message.tag,
          .element = message.element,
          .on_device = static_cast<std::uint8_t>(on_device)};
}

/// Sets the cursor up for a new message. A receiver checks the first chunk's header here.
void TransferQueue::begin(const Transfer& transfer) {
  Header header = header_of(transfer.message);
  cursor_.narrow = transfer.narrow ? 1 : 0;
  if (!sending_) {
    const Header seen = ring_.slot(started_).read_header();
    if (!is_valid_size(seen.count, seen.element) || seen.on_device > 1 || seen.narrow > 1) {
      fail(ErrorCode::runtime, "corrupt header: count ", seen.count, ", dtype ", +seen.element);
    }
    const Header sent{
        .count = seen.count, .tag = seen.tag, .element = seen.element, .on_device = seen.on_device};
    cursor_.mismatched = sent != header;
    cursor_.narrow = seen.narrow;
    header = sent;
  }
  cursor_.count = header.count;
  cursor_.tag = header.tag;
  cursor_.element = header.element;
  cursor_.on_device = header.on_device;
  cursor_.total = header.count * elements[header.element].size;
  cursor_.begun = true;
}

/// Copies the next chunk to or from its slot, or asks the device to.
void TransferQueue::start_chunk(const Transfer& transfer) {
  const Message& message = transfer.message;
  // Both sides work out each chunk's header for themselves. The receiver only compares the header
  // in the slot with its own, so a corrupt length is never used.
  Header header = cursor_.header();
  header.first = cursor_.offset == 0 ? 1 : 0;
  header.bytes =
      std::min<std::uint64_t>(cursor_.total - cursor_.offset,
                              header.on_device != 0 ? device_chunk_bytes : ring_.chunk_bytes());
  Slot& slot = ring_.slot(started_);
  if (!sending_ && slot.read_header() != header) {
    fail(ErrorCode::runtime, "corrupt header at byte ", cursor_.offset, " of a message");
  }

  std::uint64_t ticket = 0;
  if (header.bytes > 0 && !cursor_.mismatched) {
    const std::size_t in_ring = ring_.offset_of_payload(started_, header.bytes, header.narrow != 0);
    if (message.device == nullptr) {
      const Copy copy{message.data, message.layout.get(),     cursor_.offset,
                      header.bytes, ring_.memory() + in_ring, sending_};
      if (direct_ == nullptr || !direct_->try_to_add(started_, copy)) copy_on_host(copy);
    } else {
      static_assert(Ring::slots <= CommandBuffer::capacity);
      std::byte* const on_device =
          header.on_device != 0 ? route_.staging + started_ % Ring::slots * device_chunk_bytes
                                : route_.ring + in_ring;
      ticket = copy_stream().submit(transfer.kernel, {on_device, cursor_.offset, header.bytes});
    }
  }
  // The reader polls this cache line, so the header is written just before the slot is published.
  if (sending_) slot.header = header;
  tickets_[started_ % Ring::slots] = ticket;
  ++started_;
  cursor_.offset += header.bytes;
}

/// Publishes or releases, in order, the slots whose copies have ended, and wakes the peer.
void TransferQueue::pass_copied_chunks() {
  while (ring_.passed() < started_) {
    const std::uint64_t ticket = tickets_[ring_.passed() % Ring::slots];
    if (ticket != 0 && !copy_stream().has_copied(ticket)) return;
    if (sending_) {
      ring_.publish();
    } else {
      ring_.release();
    }
    ends_.peer_doorbell.ring(peer_bit_);
  }
}

/// Ends the first transfer, with a failure unless `problem` is empty. The transfer's owner may
/// destroy it as soon as `done` is set, so its fields are read before that.
void TransferQueue::finish(const std::string& problem) {
  Transfer& transfer = *first_;
  first_ = transfer.next;
  cursor_ = {};
  if (!problem.empty()) {
    transfer.failure = std::make_shared<Failure>();
    transfer.failure->message = transfer.message.describe() + ": " + problem;
    if (transfer.log != nullptr) transfer.log->add(transfer.failure);
  }
  const bool in_background = transfer.in_background, queued = transfer.log != nullptr;
  const std::shared_ptr<Transfer> kept = std::move(transfer.self);
  DeviceContext* const device = transfer.message.device;
  const Fence fence = transfer.fence;
  if (transfer.kernel != 0) copy_stream().end(transfer.kernel);
  if (transfer.only_waiter == std::this_thread::get_id()) {
    // This thread is awake, so the store need not be ordered before the doorbell.
    transfer.done.store(true, std::memory_order_release);
  } else {
    transfer.done.store(true);
  }
  if (fence) device->release(fence);
  if (in_background) --in_background_;
  if (queued) --queued_;
  ends_.own_doorbell.ring(own_bit_);
}

/// Fails the first transfer of a queue that will never move again. The user gets the array back, so
/// the proxy and the device must first stop using it.
void TransferQueue::abandon(const std::string& problem) {
  if (direct_ != nullptr) direct_->stage_unread();
  if (started_ != ring_.passed()) {
    copy_stream().settle();
    while (!sending_ && ring_.passed() < started_) ring_.release();
    started_ = ring_.passed();
  }
  finish(problem);
}

/// Starts the stall timer, or breaks the channel off once it has run for the timeout.
void TransferQueue::watch(bool count_unreached) {
  const Clock::time_point now = Clock::now();
  if (!stalled_since_) {
    // The timer starts if any transfer in the queue is awaited and reached, since the first holds
    // up the others. Those behind the first are searched only now and then: the queue may be long,
    // and a queue that waits for the device is inspected often.
    const bool look_behind = now - watched_at_ >= longest_sleep;
    if (look_behind) watched_at_ = now;
    const Transfer* due = first_;
    while (due != nullptr && !(due->awaited && due->is_ready())) {
      due = look_behind ? due->next : nullptr;
    }
    if (due != nullptr || count_unreached) stalled_since_ = now;
  } else if (now - *stalled_since_ >= ends_.timeout) {
    std::ostringstream reason;
    reason << "timed out after " << ends_.timeout.count() << " s waiting for ";
    if (started_ != ring_.passed()) {
      reason << "a copy on the device";
    } else if (first_->is_ready()) {
      reason << "rank " << ends_.peer;
    } else {
      reason << "the stream of the earliest call; calls match in their order, across all streams";
    }
    health_.break_off(CloseReason::timed_out, reason.str());
  }
}

}  // namespace transduct::detail::comm
