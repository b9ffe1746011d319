// Any member of the transducer family by its definition: a list of arcs. Nothing here comes from
// the library.
#pragma once

#include "contract/reference.hpp"

class Family {
 public:
  /// `blank` counts from 0, and `symbols` takes in TDT's durations.
  Family(Sample sample, int symbols, int blank, transduct::RnntOptions options);

  /// By forward and backward sums over the arcs, in float64.
  Expected expected() const;

  /// The score of every path, by trying every arc.
  std::vector<double> path_scores() const;

  /// Whether an allowed path uses the logits of a cell, which is t * (U+1) + u.
  bool uses(int cell) const { return used_[cell]; }

 private:
  struct Arc {
    int from, to;  // Cells; `to` is the number of cells where the arc ends a path.
    bool emits;
    std::vector<std::size_t> terms;  // Indices of the log-probabilities that it adds up.
    double bonus;
  };

  void add_arcs(int t, int u);
  void score_row(std::size_t row);
  void differentiate_row(std::size_t row, std::vector<double>& gradient) const;
  double score(const Arc& arc) const;

  Sample sample_;
  int symbols_, tokens_, blank_, width_, cells_;
  transduct::RnntOptions options_;
  std::vector<Arc> arcs_;  // In the order of `from`.
  std::vector<bool> used_;
  std::vector<double> scores_;
};
