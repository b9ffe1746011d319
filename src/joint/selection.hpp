// Which cells backward keeps, on every back end.
//
// The L1 norm of a cell's logit gradient is that of its reduced row's. An utterance's norms are
// counted in bins, eight to an octave, and bins are dropped from the lowest up while the sum of
// their upper edges stays within the tolerance. Counts are integers, so no order of summing shows.
#pragma once

#include <cmath>
#include <cstring>

#include "joint/job.hpp"

namespace transduct::detail {

/// A norm's bin is the exponent of its float, and the first bits of the mantissa.
inline constexpr int32_t bin_mantissa_bits = 3, bins_per_octave = 1 << bin_mantissa_bits;
inline constexpr int32_t norm_bins = 256 * bins_per_octave;
/// The threshold that lists every cell, whatever its norm.
inline constexpr int32_t all_cells = -1;

/// Bounds on the L1 norm of a cell's gradient.
struct Norm {
  double unclamped;  // At least the norm.
  double clamped;    // At most the norm. The two differ only under a clamp.

  TRANSDUCT_ANYWHERE int32_t bin() const {
    const auto value = static_cast<float>(unclamped);
    int32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return (bits >> (FLT_MANT_DIG - 1 - bin_mantissa_bits)) & (norm_bins - 1);
  }
};

TRANSDUCT_ANYWHERE Norm norm_of(const JointJob& job, int32_t row) {
  const JointProblem& p = job.problem;
  Norm norm{};
  for (int32_t column = 0; column < p.reduced_width(); ++column) {
    const double size = fabs(p.is_float64() ? job.reduced_row<double>(row)[column]
                                            : job.reduced_row<float>(row)[column]);
    norm.unclamped += size;
    norm.clamped += column < reduced_durations && size > p.clamp ? p.clamp : size;
  }
  return norm;
}

/// A number that no norm in the bin exceeds.
TRANSDUCT_ANYWHERE double upper_edge(int32_t bin) {
  if (bin < bins_per_octave) return FLT_MIN;  // Subnormal floats, which may have been flushed to 0.
  constexpr int32_t exponent_bias = FLT_MAX_EXP - 1;
  const double mantissa = 1 + (bin % bins_per_octave + 1.0) / bins_per_octave;
  return ldexp(mantissa, bin / bins_per_octave - exponent_bias);
}

/// The lowest bin that must be kept if the norms dropped may sum to `budget`.
TRANSDUCT_ANYWHERE int32_t lowest_kept_bin(const int32_t* counts, double budget) {
  double dropped = 0;
  for (int32_t bin = 0; bin < norm_bins; ++bin) {
    if (counts[bin] == 0) continue;
    dropped += counts[bin] * upper_edge(bin);
    if (dropped > budget) return bin;
  }
  return norm_bins;
}

/// Whether a cell of an ordinary utterance belongs in the list. `lattices` is `job.lattice_job()`.
TRANSDUCT_ANYWHERE bool is_listed(const JointJob& job, const Job& lattices, JointCell cell,
                                  int32_t row, int32_t threshold) {
  if (!lattices.is_cell(cell.b, cell.t, cell.u)) return false;
  if (threshold == all_cells) return true;
  const Norm norm = norm_of(job, row);
  return norm.unclamped > 0 && norm.bin() >= threshold;
}

}  // namespace transduct::detail
