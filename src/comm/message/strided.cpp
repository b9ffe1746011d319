#include "comm/message/strided.hpp"

#include <algorithm>
#include <cstring>

#include "runtime/errors/fail.hpp"

namespace transduct::detail::comm {
namespace {

/// How far ahead of a copy its memory is prefetched. A copy no longer than this gains nothing.
constexpr std::size_t prefetch_bytes = 1024;

/// Copies to or from a slot. Every line of a slot was last in the other core's cache, so the speed
/// depends on how many lines are on their way at once. Prefetching them is faster than memcpy,
/// whose hardware prefetch stops at each page.
template <std::size_t vector_bytes>
[[gnu::always_inline]] inline void copy_lines(std::byte* to, const std::byte* from,
                                              std::size_t bytes) {
  using Vector [[gnu::vector_size(vector_bytes), gnu::aligned(1), gnu::may_alias]] = char;
  constexpr std::size_t line = 64;  // Bytes in a cache line.
  constexpr int for_reading = 0, for_writing = 1;
  std::size_t at = 0;
  for (; at + line <= bytes; at += line) {
    __builtin_prefetch(from + at + prefetch_bytes, for_reading);
    __builtin_prefetch(to + at + prefetch_bytes, for_writing);
    for (std::size_t part = 0; part < line; part += vector_bytes) {
      *reinterpret_cast<Vector*>(to + at + part) =
          *reinterpret_cast<const Vector*>(from + at + part);
    }
  }
  if (at < bytes) std::memcpy(to + at, from + at, bytes - at);
}

#ifdef __x86_64__
[[gnu::target("avx2,prfchw")]] void copy_lines_avx2(std::byte* to, const std::byte* from,
                                                    std::size_t bytes) {
  copy_lines<32>(to, from, bytes);
}
#endif

void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes,
                [[maybe_unused]] bool to_slot) {
  if (bytes <= prefetch_bytes) {
    std::memcpy(to, from, bytes);
    return;
  }
  // A sanitizer can't see what assembly reads and writes, so its builds take the loop below.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
  // An ordinary store first fetches its line from the reader's cache. On AMD processors `rep movsb`
  // is three times as fast between cores that share no cache. Some versions of memcpy avoid that
  // instruction there, so it is named here.
  if (to_slot && __builtin_cpu_is("amd")) {
    asm volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes) : : "memory");
    return;
  }
#endif
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return copy_lines_avx2(to, from, bytes);
#endif
  copy_lines<16>(to, from, bytes);
}

template <std::size_t word>
void copy_words(std::byte* to, std::int64_t to_stride, const std::byte* from,
                std::int64_t from_stride, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_stride, from + i * from_stride, word);
  }
}

void copy_strided(const Copy& copy, const Strided& layout) {
  const std::int64_t word = layout.word, stride = layout.strides[0];
  const auto copy_row = word == 8   ? copy_words<8>
                        : word == 4 ? copy_words<4>
                        : word == 2 ? copy_words<2>
                                    : copy_words<1>;
  std::int64_t index = static_cast<std::int64_t>(copy.offset) / word;
  const std::int64_t end = index + static_cast<std::int64_t>(copy.bytes) / word;
  for (std::byte* packed = copy.slot; index < end;) {
    const std::int64_t count = std::min(end - index, layout.extents[0] - index % layout.extents[0]);
    std::byte* row = copy.array + layout.offset_of(index);
    if (stride == word) {
      std::memcpy(copy.sending ? packed : row, copy.sending ? row : packed, count * word);
    } else if (copy.sending) {
      copy_row(packed, word, row, stride, count);
    } else {
      copy_row(row, stride, packed, word, count);
    }
    packed += count * word;
    index += count;
  }
}

}  // namespace

Strided Strided::of(const void* data, int element_bytes, int dimensions,
                    const std::int64_t* extents, const std::int64_t* strides) {
  Strided layout;
  layout.word = std::min<int>(element_bytes, sizeof(std::uint64_t));
  while (reinterpret_cast<std::uintptr_t>(data) % layout.word != 0) layout.word /= 2;
  const auto add = [&](std::int64_t extent, std::int64_t stride) {
    const int last = layout.dimensions - 1;
    if (extent == 1) return;
    if (last >= 0 && stride == layout.extents[last] * layout.strides[last]) {
      layout.extents[last] *= extent;
      return;
    }
    require(layout.dimensions < most_dimensions, "array has more than ", most_dimensions,
            " dimensions that are not contiguous with one another");
    layout.extents[layout.dimensions] = extent;
    layout.strides[layout.dimensions] = stride;
    ++layout.dimensions;
  };
  add(element_bytes / layout.word, layout.word);
  for (int d = dimensions - 1; d >= 0; --d) add(extents[d], strides[d] * element_bytes);
  if (layout.dimensions == 0) return {layout.word, 1, {1}, {layout.word}};
  return layout;
}

bool Strided::repeats() const { return std::count(strides, strides + dimensions, 0) > 0; }

void copy_on_host(const Copy& copy) {
  if (copy.layout != nullptr) return copy_strided(copy, *copy.layout);
  std::byte* piece = copy.array + copy.offset;
  copy_bytes(copy.sending ? copy.slot : piece, copy.sending ? piece : copy.slot, copy.bytes,
             copy.sending);
}

}  // namespace transduct::detail::comm
