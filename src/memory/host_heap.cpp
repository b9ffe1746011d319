#include "memory/host_heap.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "memory/policy.hpp"

namespace transduct::detail::host_heap {
namespace {

// The first two sizes are the bounds of the threshold from which glibc's malloc maps fresh memory.
/// An allocation of this size or more is whole pages, which stay untouched until the caller uses
/// them.
constexpr std::size_t smallest_large = std::size_t{128} << 10;
/// Up to this size it is quicker to write zeros to resident pages than to fault in new ones.
constexpr std::size_t most_zeros_written = std::size_t{32} << 20;
/// Below this, most of the contents lie outside whole huge pages, and so would be copied anyway.
constexpr std::size_t least_moved = 2 * huge_page;
/// Growth leaves room for one part in this many more, so repeated growth takes linear time.
constexpr std::size_t growth_divisor = 2;

/// The record of an allocation, which must be found from its address alone. A small allocation has
/// the record just before its data. A large one, whose data starts a page, has it in
/// `LargeEntries`.
struct alignas(cache_line) Entry {
  Block block;
  std::size_t size = 0;      ///< The bytes that the caller last asked for.
  std::size_t capacity = 0;  ///< The bytes to which the allocation can grow in place.
};
static_assert(sizeof(Entry) < block_alignment);

/// The one instance is never destroyed, since arrays may be freed after the static destructors have
/// run.
struct LargeEntries {
  std::mutex mutex;
  std::unordered_map<void*, Entry> by_address;

  static LargeEntries& get() {
    static LargeEntries& entries = *new LargeEntries;
    const auto unlock = [] { entries.mutex.unlock(); };
    [[maybe_unused]] static const int registered =
        pthread_atfork([] { entries.mutex.lock(); }, unlock, unlock);
    return entries;
  }
};

std::size_t system_page() {
  static const auto size = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return size;
}

/// The record before a small allocation leaves its data unaligned, which tells the two kinds apart.
bool is_large(const void* data) { return padding(data, block_alignment) == 0; }

Entry& entry_of(void* data) {
  if (!is_large(data)) return static_cast<Entry*>(data)[-1];
  const std::lock_guard lock(LargeEntries::get().mutex);
  return LargeEntries::get().by_address.at(data);
}

Block take(std::size_t bytes) {
  return Policy::of(default_allocator()).allocate(bytes, {}, /*may_wait=*/false);
}

/// A large allocation, at the same offset from a multiple of `unit` as `model`, or at such a
/// multiple if `model` is null.
std::byte* place_large(std::size_t bytes, std::size_t capacity, std::size_t unit,
                       const void* model) {
  const Block block = take(round_up(capacity, system_page()) + unit - block_alignment);
  const std::size_t head = (padding(block.ptr, unit) - padding(model, unit)) & (unit - 1);
  std::byte* const data = static_cast<std::byte*>(block.ptr) + head;
  const std::lock_guard lock(LargeEntries::get().mutex);
  LargeEntries::get().by_address.emplace(data, Entry{block, bytes, capacity});
  return data;
}

/// Returns memory for `bytes` that can grow in place to `capacity`, or null. If `donor` is not
/// null, the memory lies at the same offset within a huge page as `donor`, so that whole pages can
/// be remapped from there.
std::byte* place(std::size_t bytes, std::size_t capacity, const void* donor = nullptr) noexcept {
  if (bytes > largest_request) return nullptr;
  try {
    if (capacity >= smallest_large) {
      return place_large(bytes, capacity, donor != nullptr ? huge_page : system_page(), donor);
    }
    const Block block = take(sizeof(Entry) + capacity);
    return reinterpret_cast<std::byte*>(new (block.ptr) Entry{block, bytes, capacity} + 1);
  } catch (const std::exception&) {
    return nullptr;
  }
}

/// `bytes` is at most `most_zeros_written`. If the system does not tell, the answer is true.
bool is_mostly_resident(void* pages, std::size_t bytes) {
  constexpr std::size_t smallest_system_page = 4096;
  std::array<unsigned char, most_zeros_written / smallest_system_page> states{};
  if (mincore(pages, bytes, states.data()) != 0) return true;
  const std::size_t count = bytes / system_page();
  std::size_t resident = 0;
  for (std::size_t page = 0; page < count; ++page) resident += states[page] & 1U;
  return 2 * resident > count;
}

/// Hands the contents of `from` to `to`, which lies at the same offset within a huge page.
void move_contents(Range from, std::byte* to) {
  const Range pages = whole_pages(from, huge_page);
  const auto target = [&](const std::byte* source) { return to + (source - from.address); };
  std::memcpy(to, from.address, pages.address - from.address);
  std::memcpy(target(pages.end()), pages.end(), from.end() - pages.end());
  // Libraries that register memory with a network card learn of changed pages from `madvise`.
  madvise(target(pages.address), pages.size, MADV_DONTNEED);
  for (std::byte* page = pages.address; page < pages.end(); page += huge_page) {
    if (!move_host_page({page, target(page)}, huge_page))
      std::memcpy(target(page), page, huge_page);
  }
  madvise(pages.address, pages.size, MADV_DONTNEED);
}

}  // namespace

void* allocate(std::size_t bytes) noexcept { return place(bytes, bytes); }

void* allocate_zeroed(std::size_t bytes) noexcept {
  void* const data = allocate(bytes);
  if (data == nullptr) return nullptr;
  if (is_large(data)) {
    const std::size_t whole = round_up(bytes, system_page());
    const bool discards = whole > most_zeros_written || !is_mostly_resident(data, whole);
    // Anonymous pages read as zeros once they are discarded.
    if (discards && madvise(data, whole, MADV_DONTNEED) == 0) return data;
  }
  return std::memset(data, 0, bytes);
}

// Once pages have moved there is no way back, so a failure among them ends the process.
void* resize(void* data, std::size_t bytes) noexcept {  // NOLINT(bugprone-exception-escape)
  if (data == nullptr) return allocate(bytes);
  Entry& entry = entry_of(data);
  if (bytes <= entry.capacity && bytes >= entry.capacity / 2) {
    entry.size = bytes;
    return data;
  }
  const bool grows = bytes > entry.capacity;
  const Range kept{static_cast<std::byte*>(data), std::min(bytes, entry.size)};
  const void* const donor = kept.size >= least_moved ? data : nullptr;
  const std::size_t roomy = entry.capacity + entry.capacity / growth_divisor;
  std::byte* moved = grows && roomy > bytes ? place(bytes, roomy, donor) : nullptr;
  if (moved == nullptr) moved = place(bytes, bytes, donor);
  if (moved == nullptr) return grows ? nullptr : data;
  if (donor != nullptr) {
    move_contents(kept, moved);
  } else {
    std::memcpy(moved, data, kept.size);
  }
  release(data);
  return moved;
}

void release(void* data) noexcept {  // NOLINT(bugprone-exception-escape): the block is our own.
  if (data == nullptr) return;
  const Block block = entry_of(data).block;
  if (is_large(data)) {
    const std::lock_guard lock(LargeEntries::get().mutex);
    LargeEntries::get().by_address.erase(data);
  }
  default_allocator().release(block);
}

}  // namespace transduct::detail::host_heap
