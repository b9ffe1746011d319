// The contents of `Block::opaque`, by which the allocator finds and checks a block that it is
// given.
#pragma once

#include "memory/stream_pool.hpp"
#include "transduct/allocator.hpp"

namespace transduct::detail {

enum HandleField { allocator_field, owner_field, node_field, version_field };

/// The public handle of a live node. `owner` is the pool that made the node.
inline Block make_handle(std::uint64_t allocator_id, StreamPool& owner, Node* node,
                         std::size_t nbytes) {
  return {node->address,
          nbytes,
          {allocator_id, reinterpret_cast<std::uintptr_t>(&owner),
           reinterpret_cast<std::uintptr_t>(node), node->version}};
}

// Pools and nodes live as long as their allocator. So once the allocator's id has been checked,
// these two functions are safe even on the handle of a block that was released long ago.

inline StreamPool& owner_of(const Block& block) {
  return *reinterpret_cast<StreamPool*>(block.opaque[owner_field]);
}

inline Node* node_of(const Block& block) {
  return reinterpret_cast<Node*>(block.opaque[node_field]);
}

}  // namespace transduct::detail
