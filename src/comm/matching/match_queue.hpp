#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "comm/channel/transfer.hpp"

namespace transduct::detail::comm {

/// Holds messages that wait for a receive, or receives that wait for a message, by tag and peer.
/// These are MPI's queues of unexpected messages and of posted receives. The Matcher's lock guards
/// them.
template <class Item>
class MatchQueue {
 public:
  struct Entry {
    int peer;
    Item item;
  };

  bool empty() const { return items_.empty(); }

  void add(std::int32_t tag, int peer, Item item) {
    ++arrivals_;
    items_.emplace(Key{tag, peer, arrivals_}, std::move(item));
  }

  /// Removes and returns the oldest item that has this tag and matches `peer`. `any_source`, as the
  /// argument or as an item's peer, matches every peer.
  std::optional<Entry> take(std::int32_t tag, int peer) {
    auto oldest = items_.end();
    const auto consider = [&](auto found) {
      if (oldest == items_.end() || found->first.arrival < oldest->first.arrival) oldest = found;
    };
    if (peer == any_source) {
      // This visits only the oldest item of each peer. `any_source` sorts before every rank.
      for (auto found = first_from(tag, any_source); has_tag(found, tag);
           found = first_from(tag, found->first.peer + 1)) {
        consider(found);
      }
    } else {
      for (const int source : {any_source, peer}) {
        const auto found = first_from(tag, source);
        if (has_tag(found, tag) && found->first.peer == source) consider(found);
      }
    }
    if (oldest == items_.end()) return {};
    auto taken = items_.extract(oldest);
    return Entry{taken.key().peer, std::move(taken.mapped())};
  }

  /// Removes the items for which `drop(peer, item)` is true, and returns how many.
  template <class Drop>
  std::size_t remove_if(const Drop& drop) {
    return std::erase_if(items_,
                         [&](const auto& entry) { return drop(entry.first.peer, entry.second); });
  }

 private:
  struct Key {
    std::int32_t tag;
    int peer;
    std::uint64_t arrival;
    friend auto operator<=>(const Key&, const Key&) = default;
  };

  /// Returns the oldest item with this tag and peer or, if there is none, the item that follows in
  /// the map.
  auto first_from(std::int32_t tag, int peer) { return items_.lower_bound({tag, peer, 0}); }
  bool has_tag(typename std::map<Key, Item>::const_iterator found, std::int32_t tag) const {
    return found != items_.end() && found->first.tag == tag;
  }

  std::map<Key, Item> items_;
  std::uint64_t arrivals_ = 0;
};

}  // namespace transduct::detail::comm
