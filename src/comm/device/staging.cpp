#include "comm/device/staging.hpp"

#include <mutex>
#include <vector>

#include "runtime/errors/fail.hpp"

namespace transduct::detail::comm {
namespace {

StagingClaim& claim_in(const SharedMemory& segment) {
  return *reinterpret_cast<StagingClaim*>(segment.data());
}

/// Device memory that this process has exported, and the segment whose claim says if the peer maps
/// it.
struct Loan {
  Accelerator* accelerator;
  std::byte* memory;
  std::shared_ptr<SharedMemory> segment;
};

/// Frees exported device memory once the peer no longer maps it. Until then the memory is kept in a
/// list, which is checked again whenever another channel ends.
void free_when_returned(Loan loan) {
  static std::mutex mutex;
  static auto& loans = *new std::vector<Loan>;
  const std::lock_guard held(mutex);
  loans.push_back(std::move(loan));
  std::erase_if(loans, [](const Loan& waiting) {
    if (claim_in(*waiting.segment).imported != 0) return false;
    waiting.accelerator->free(waiting.memory);
    return true;
  });
}

}  // namespace

std::unique_ptr<Staging> Staging::pin(DeviceContext& device,
                                      std::shared_ptr<SharedMemory> segment) {
  std::unique_ptr<Staging> staging(new Staging(device, std::move(segment)));
  staging->data_ = device.accelerator().pin(staging->segment_->data(), staging->segment_->size());
  staging->kind_ = Kind::pinned;
  return staging;
}

std::unique_ptr<Staging> Staging::share(DeviceContext& device,
                                        std::shared_ptr<SharedMemory> segment, std::size_t bytes,
                                        const Health& health) {
  StagingClaim& claim = claim_in(*segment);
  std::unique_ptr<Staging> staging(new Staging(device, std::move(segment)));
  staging->health_ = &health;
  // A peer that has left has taken its device memory along. No message is lost by that, since a
  // rank waits for its memory to be read before it closes.
  if (health.departure() != CloseReason::none)
    fail(ErrorCode::runtime, health.describe_departure());
  std::uint32_t state = StagingClaim::unclaimed;
  if (claim.state.compare_exchange_strong(state, StagingClaim::allocating)) {
    staging->lend(bytes);
  } else if (state == StagingClaim::offered) {
    staging->borrow(bytes);
  }
  if (staging->kind_ == Kind::none) return nullptr;
  return staging;
}

/// Allocates the staging memory, and offers its handle to the peer.
void Staging::lend(std::size_t bytes) {
  StagingClaim& claim = claim_in(*segment_);
  try {
    data_ = accelerator_.allocate(bytes, claim.handle);
  } catch (...) {
    claim.state = StagingClaim::unclaimed;
    throw;
  }
  kind_ = Kind::lent;
  claim.state = StagingClaim::offered;
}

/// Maps the memory that the peer has offered, unless the peer withdraws it first.
void Staging::borrow(std::size_t bytes) {
  StagingClaim& claim = claim_in(*segment_);
  // This side sets `imported` and then reads `state`. The owner sets `state` and then reads
  // `imported`. So at least one sees the other, and memory is never imported while it is being
  // freed.
  claim.imported = 1;
  try {
    if (claim.state == StagingClaim::offered) {
      data_ = accelerator_.import(Accelerator::Handle(claim.handle), bytes);
      kind_ = Kind::borrowed;
      return;
    }
  } catch (...) {
    claim.imported = 0;
    throw;
  }
  claim.imported = 0;
}

Staging::~Staging() {
  StagingClaim& claim = claim_in(*segment_);
  if (kind_ == Kind::pinned) {
    accelerator_.unpin(segment_->data());
  } else if (kind_ == Kind::borrowed) {
    accelerator_.unimport(data_);
    claim.imported = 0;
  } else if (kind_ == Kind::lent) {
    claim.state = StagingClaim::withdrawn;
    if (health_->departure() == CloseReason::died) claim.imported = 0;
    free_when_returned({&accelerator_, data_, segment_});
  }
}

}  // namespace transduct::detail::comm
