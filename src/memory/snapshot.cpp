#include "memory/snapshot.hpp"

#include <algorithm>
#include <string_view>

namespace transduct::detail {
namespace {

/// Writes protocol 2 of Python's pickle: integers, strings, lists and dictionaries.
/// Items are appended to a list one by one. The viewer passes the items of an APPENDS as the
/// arguments of one JavaScript call, which overflows the stack if there are many.
class Pickle {
 public:
  Pickle& put(std::uint64_t number) {
    // Pickle's integers are signed, so one with the top bit set needs a further zero byte.
    const int width = int{sizeof number} + (static_cast<std::int64_t>(number) < 0 ? 1 : 0);
    bytes_ += {long1, static_cast<char>(width)};
    return little_endian(number, width);
  }

  /// `text` is one of at most 256 literals. Each is written once, and then referred to by a byte.
  Pickle& put(std::string_view text) {
    const auto known = std::ranges::find(memo_, text);
    const auto index = static_cast<char>(known - memo_.begin());
    if (known != memo_.end()) {
      bytes_ += {binget, index};
      return *this;
    }
    memo_.push_back(text);
    bytes_ += binunicode;
    little_endian(text.size(), sizeof(std::uint32_t));
    bytes_ += text;
    bytes_ += {binput, index};
    return *this;
  }

  template <class Value>
  Pickle& field(std::string_view key, const Value& value) {
    return put(key).put(value);
  }

  Pickle& open_dict() { return raw("}("); }  // EMPTY_DICT, MARK
  Pickle& close_dict() { return raw("u"); }  // SETITEMS
  Pickle& list() { return raw("]"); }        // EMPTY_LIST
  Pickle& append() { return raw("a"); }      // APPEND
  std::string finish() {
    raw(".");  // STOP
    return std::move(bytes_);
  }

 private:
  // Opcodes are named as in Python's `pickletools`.
  static constexpr char long1 = '\x8a';
  static constexpr char binunicode = 'X';
  static constexpr char binput = 'q';
  static constexpr char binget = 'h';

  Pickle& raw(std::string_view opcodes) {
    bytes_ += opcodes;
    return *this;
  }

  Pickle& little_endian(std::uint64_t number, int width) {
    for (int i = 0; i < width; ++i, number >>= 8) bytes_ += static_cast<char>(number & 0xff);
    return *this;
  }

  std::string bytes_ = "\x80\x02";  // PROTO 2
  std::vector<std::string_view> memo_;
};

std::uint64_t number_of(const std::byte* address) {
  return reinterpret_cast<std::uintptr_t>(address);
}

void put_block(Pickle& out, Range range, std::string_view state) {
  if (!range) return;
  out.open_dict().field("address", number_of(range.address)).field("size", range.size);
  out.field("requested_size", range.size).field("state", state);
  out.put("frames").list().close_dict().append();
}

/// The viewer wants a stream and a type for each segment. Ours have neither, so those are fixed.
void put_segments(Pickle& out, const Snapshot& snapshot) {
  auto block = snapshot.blocks.begin();
  for (const Range segment : snapshot.reservations) {
    out.open_dict().field("device", snapshot.device_index).field("stream", 0U);
    out.field("address", number_of(segment.address)).field("total_size", segment.size);
    out.field("segment_type", "large").put("blocks").list();
    std::size_t allocated = 0;
    std::byte* cursor = segment.address;
    const auto put_gap = [&](std::byte* end) {
      put_block(out, {cursor, static_cast<std::size_t>(end - cursor)}, "inactive");
    };
    for (; block != snapshot.blocks.end() && block->range.address < segment.end(); ++block) {
      if (block->holders.empty()) continue;  // The trace has it as freed.
      put_gap(block->range.address);
      put_block(out, block->range, "active_allocated");
      allocated += block->range.size;
      cursor = block->range.end();
    }
    put_gap(segment.end());
    out.field("allocated_size", allocated).field("active_size", allocated).close_dict().append();
  }
}

void put_entry(Pickle& out, const AllocatorRecord& record, std::string_view action) {
  out.open_dict().field("action", action).field("addr", record.address);
  out.field("size", record.nbytes).field("stream", record.stream).field("time_us", record.time_us);
  if (record.action == AllocatorAction::out_of_memory) out.field("device_free", 0U);
  out.put("frames").list().close_dict().append();
}

void put_trace(Pickle& out, const std::vector<AllocatorRecord>& records) {
  for (const AllocatorRecord& record : records) {
    switch (record.action) {
      case AllocatorAction::allocate:
        put_entry(out, record, "alloc");
        break;
      case AllocatorAction::free:
        put_entry(out, record, "free_requested");
        put_entry(out, record, "free_completed");
        break;
      case AllocatorAction::reserve:
        put_entry(out, record, "segment_map");
        break;
      case AllocatorAction::unreserve:
        put_entry(out, record, "segment_unmap");
        break;
      case AllocatorAction::out_of_memory:
        put_entry(out, record, "oom");
        break;
      case AllocatorAction::share:
      case AllocatorAction::release:
        break;  // The viewer knows nothing of references.
    }
  }
}

}  // namespace

std::string to_pickle(const Snapshot& snapshot) {
  Pickle out;
  out.open_dict().put("segments").list();
  put_segments(out, snapshot);
  out.put("device_traces").list();
  // The viewer indexes the traces by device, so each earlier device gets an empty one.
  for (int device = 0; device < snapshot.device_index; ++device) out.list().append();
  put_trace(out.list(), snapshot.records);
  return out.append().close_dict().finish();
}

}  // namespace transduct::detail
