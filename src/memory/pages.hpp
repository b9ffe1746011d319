#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "transduct/stream.hpp"

namespace transduct::detail {

/// A back end's raw memory: address space, and the pages behind it. Addresses and sizes are
/// multiples of `page_size`.
class Pages {
 public:
  struct Move {
    std::byte* from;
    std::byte* to;
  };

  virtual ~Pages() = default;
  virtual std::size_t page_size() const = 0;
  /// Returns addresses with no memory behind them, or null if there are none.
  virtual std::byte* reserve(std::size_t bytes) = 0;
  virtual void unreserve(std::byte* address, std::size_t bytes) = 0;
  /// Whether `unreserve` takes a part of what `reserve` gave.
  virtual bool unreserves_parts() const = 0;
  /// Puts memory behind reserved addresses. If there is none, it changes nothing and returns false.
  virtual bool map(std::byte* address, std::size_t bytes) = 0;
  virtual void unmap(std::byte* address, std::size_t bytes) = 0;

  // A page moves in three steps, so that work which is queued may still use its old address:
  // `begin_moves`, then `finish_moves` in stream order, and `unmap` of the old address once that
  // point is complete. Before the second step, an `unmap` of the new address undoes the first.

  /// The new addresses must be consecutive. If they can't be mapped, it changes nothing and returns
  /// false.
  virtual bool begin_moves(std::span<const Move> moves) = 0;
  virtual void finish_moves(std::vector<Move> moves, const Stream& stream) = 0;
};

/// Anonymous memory, on transparent huge pages unless `limit` is too small for them.
std::unique_ptr<Pages> make_host_pages(std::size_t limit);

/// Moves a page of anonymous memory to `to`, and leaves both addresses mapped. If Linux refuses, it
/// returns false, with the contents still at `from` and zeros at `to`.
bool move_host_page(Pages::Move move, std::size_t page_size);

namespace cuda {
std::unique_ptr<Pages> make_pages(int index);
}

}  // namespace transduct::detail
