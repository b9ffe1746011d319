#pragma once

namespace transduct::detail::cuda {

/// Doubles are slow on most GPUs, so for float32 costs the lattice takes exp and log1p in float.
/// That errs by about 1e-7 of the probability concerned, which would show in a cost near zero. So
/// paths whose log-probability is above this are summed in double. Below it a path holds less than
/// 1e-5 of the probability, and the error is below 1e-12.
inline constexpr double least_log_probability_in_double = -12;

}  // namespace transduct::detail::cuda
