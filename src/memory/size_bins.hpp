#pragma once

#include <array>
#include <bit>

#include "memory/node.hpp"

namespace transduct::detail {

/// Free nodes by size. A *bin* is an unsorted list: there is one for each size below 32 KiB, and 64
/// for each doubling above. Two levels of bits tell which bins have nodes, so the next such bin is
/// found in constant time. Sizes come in no predictable order, so the bits are kept without
/// branches.
class SizeBins {
 public:
  SizeBins() { heads_.fill(&end_); }
  SizeBins(const SizeBins&) = delete;
  SizeBins& operator=(const SizeBins&) = delete;

  static unsigned bin_of(std::size_t bytes) {
    const std::size_t units = bytes / block_alignment;
    const unsigned shift = highest(units | bins_per_doubling) - doubling_bits;
    return shift * bins_per_doubling + static_cast<unsigned>(units >> shift);
  }

  void insert(Node* node) {
    const unsigned bin = bin_of(node->size);
    node->bin = bin;
    node->link = &heads_[bin];
    node->next = heads_[bin];
    node->next->link = &node->next;
    heads_[bin] = node;
    bins_in_use_[bin / word_bits] |= bit(bin % word_bits);
    words_in_use_ |= bit(bin / word_bits);
  }

  void remove(Node* node) {
    const unsigned bin = node->bin;
    *node->link = node->next;
    node->next->link = node->link;
    bins_in_use_[bin / word_bits] ^= std::uint64_t{heads_[bin] == &end_} << bin % word_bits;
    words_in_use_ ^= std::uint64_t{bins_in_use_[bin / word_bits] == 0} << bin / word_bits;
  }

  /// A node that holds `bytes`, or null if none does. It is close to the smallest such node.
  Node* best_fit(std::size_t bytes) const {
    Node* const first = first_from(bin_of(bytes));
    if (first == nullptr || first->size >= bytes) [[likely]] {
      return first;
    }
    // The request's own bin also has smaller nodes. All are tried only if no larger bin serves.
    Node* const larger = first_from(first->bin + 1);
    int tried = 0;
    for (Node* node = first; node != &end_; node = node->next, ++tried) {
      if (larger != nullptr && tried == short_walk) break;
      if (node->size >= bytes) return node;
    }
    return larger;
  }

  /// Calls `visit` on the nodes of at least `bytes`, smallest bin first, until it returns false.
  template <class Visit>
  void ascend(std::size_t bytes, const Visit& visit) const {
    for (Node* head = first_from(bin_of(bytes)); head != nullptr;
         head = first_from(head->bin + 1)) {
      for (Node* node = head; node != &end_; node = node->next) {
        if (node->size >= bytes && !visit(node)) return;
      }
    }
  }

  /// Calls `visit` on the nodes, largest bin first, until it returns false.
  template <class Visit>
  void descend(const Visit& visit) const {
    for (std::uint64_t words = words_in_use_; words != 0; words ^= bit(highest(words))) {
      const unsigned word = highest(words);
      for (std::uint64_t bins = bins_in_use_[word]; bins != 0; bins ^= bit(highest(bins))) {
        for (Node* node = heads_[word * word_bits + highest(bins)]; node != &end_;
             node = node->next) {
          if (!visit(node)) return;
        }
      }
    }
  }

 private:
  static constexpr unsigned word_bits = 64;
  static constexpr unsigned doubling_bits = 6;
  static constexpr unsigned bins_per_doubling = 1U << doubling_bits;
  /// How many nodes of a request's own bin are tried when a larger bin could serve it.
  static constexpr int short_walk = 3;
  static constexpr unsigned word_count = 36;  // For twice the largest request, and a bin beyond.

  static constexpr std::uint64_t bit(unsigned index) { return std::uint64_t{1} << index; }
  static unsigned highest(std::uint64_t bits) { return word_bits - 1 - std::countl_zero(bits); }

  /// The head of the first bin from `bin` on that has nodes, or null.
  Node* first_from(unsigned bin) const {
    const unsigned own = bin / word_bits;
    const std::uint64_t own_bins = bins_in_use_[own] & (~std::uint64_t{0} << bin % word_bits);
    const std::uint64_t words =
        (words_in_use_ & (~std::uint64_t{1} << own)) | std::uint64_t{own_bins != 0} << own;
    if (words == 0) return nullptr;
    const unsigned word = std::countr_zero(words);
    const std::uint64_t bins = own_bins | (bins_in_use_[word] & -std::uint64_t{own_bins == 0});
    return heads_[word * word_bits + std::countr_zero(bins)];
  }

  Node end_;  // A sentinel that ends every list, so that linking needs no test for null.
  std::uint64_t words_in_use_ = 0;  // Bit w is set if `bins_in_use_[w]` is not 0.
  std::array<std::uint64_t, word_count> bins_in_use_{};
  std::array<Node*, word_count * word_bits> heads_;
};

}  // namespace transduct::detail
