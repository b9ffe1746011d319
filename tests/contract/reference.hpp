// The loss by its definition, and 16-bit floats by theirs. Nothing here comes from the library.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "transduct/rnnt.hpp"

struct Sample {
  int frames = 0;
  std::vector<int> labels{};
  std::vector<double> logits{};  // [T, U+1, V]
  bool is_windowed = false;
  std::vector<std::pair<int, int>> windows{};
};

struct Expected {
  double cost = 0;
  std::vector<double> gradient{};
};

double log_add(double a, double b);

/// The plain loss, by the forward and backward recurrences in float64.
Expected reference(const Sample& sample, int symbols, int blank,
                   const transduct::RnntOptions& options);

/// The cost, by adding up every path.
double cost_of_all_paths(const Sample& sample, int symbols, int blank);

/// The cost when all logits are equal.
double cost_of_equal_logits(int frames, int labels, int symbols);

void write_element(transduct::DType dtype, std::byte* address, double value);
double read_element(transduct::DType dtype, const std::byte* address);
/// `value` after a trip through `dtype`.
double rounded(transduct::DType dtype, double value);
