#include "comm/device/conveyor.hpp"

#include <sched.h>

#include <algorithm>

#include "comm/system/os.hpp"

namespace transduct::detail::comm {

void Conveyor::queue(std::uint64_t message, std::byte* array, const Strided* layout,
                     std::uint64_t bytes, bool sending) {
  accelerator_.await(stream_, board_on_device_ + offsetof(OrderBoard, begun), message);
  accelerator_.copy(stream_, {reinterpret_cast<OrderBoard*>(board_on_device_), message, array,
                              layout != nullptr ? *layout : Strided(), bytes, sending});
}

std::uint64_t Conveyor::order(std::uint64_t message, const Order& order) {
  const std::uint64_t chunk = read_board(board_.ordered);
  board_.orders[chunk % OrderBoard::capacity] = order;
  write_board(board_.ordered, chunk + 1);
  write_board(board_.begun, message);
  return chunk + 1;
}

bool Conveyor::has_copied(std::uint64_t ticket) const {
  return std::ranges::all_of(
      board_.copied, [&](const std::uint64_t& count) { return read_board(count) >= ticket; });
}

void Conveyor::settle() const {
  constexpr Seconds patience(0.5);  // Far longer than a working device needs for a ring of chunks.
  const Deadline deadline(patience);
  while (!is_settled() && !deadline.passed()) sched_yield();
}

void Conveyor::end(std::uint64_t message) {
  write_board(board_.ended, message);
  write_board(board_.begun, message);
}

}  // namespace transduct::detail::comm
