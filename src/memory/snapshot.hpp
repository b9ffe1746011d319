#pragma once

#include <string>
#include <vector>

#include "memory/range.hpp"
#include "transduct/allocator_stats.hpp"

namespace transduct::detail {

/// An allocator's memory at one moment.
struct Snapshot {
  struct Block {
    Range range;
    /// Each reference's stream id. A released block that is not yet back in its pool has none.
    std::vector<std::uint64_t> holders = {};
  };

  int device_index = 0;
  std::vector<Range> reservations;  ///< The mapped runs, or the upstream's segments, by address.
  std::vector<Block> blocks;        ///< By address. Adopted blocks are left out.
  std::vector<AllocatorRecord> records;
};

/// The snapshot in the format of `torch.cuda.memory._dump_snapshot`, for PyTorch's memory viewer.
std::string to_pickle(const Snapshot& snapshot);

}  // namespace transduct::detail
