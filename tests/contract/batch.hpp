// Samples laid out as tensors, run through the library and compared with the reference.
#pragma once

#include <gtest/gtest.h>

#include <random>

#include "contract/reference.hpp"

/// Each program that links the contract suite says which back end it tests. Its memory is the
/// host's either way.
transduct::Device device_under_test();
/// Whether that back end is emulated, and too slow for large cases.
bool is_slow_device();

enum class Order { row_major, gaps, transposed, reversed };

struct Batch {
  int symbols = 5;
  int blank = 0;
  std::vector<Sample> samples{};
  transduct::RnntOptions options{};
  std::vector<double> upstream{};

  transduct::DType dtype = transduct::DType::float32;
  bool float32_gradient = false;
  bool packed = false;
  bool in_place = false;
  int padding = 0;  // Beyond the longest lengths; it holds NaN and -1.
  Order order = Order::row_major, gradient_order = Order::row_major;
  transduct::DType integer_dtype = transduct::DType::int32;
  bool host_integers = false;
  bool windowed = false;
  bool is_variant = false;  // Whether it takes the reference of the whole family.

  /// Adds a sample with random labels and windows, and normal logits of this deviation.
  Sample& add(std::mt19937& random, int frames, int labels, double deviation = 1);
};

/// An empty batch of a random member of the family. It needs at least 6 symbols.
Batch random_variant(std::mt19937& random, int symbols);

/// A tensor in an allocation of exactly its size, so that the sanitizers see a step outside.
class Tensor {
 public:
  Tensor(transduct::DType dtype, std::vector<std::int64_t> shape, Order order, double fill);

  transduct::Layout layout;
  std::vector<std::byte> bytes;

  std::byte* data() { return bytes.data() + origin_; }
  /// By row-major index.
  void set(std::int64_t index, double value);
  double get(std::int64_t index);

 private:
  std::byte* address(std::int64_t index);
  std::int64_t origin_ = 0;
};

/// A batch's tensors, which a test may tamper with before it runs them.
class Tensors {
 public:
  explicit Tensors(const Batch& batch);

  Batch batch;
  Tensor logits, gradient, targets, logit_lengths, target_lengths, windows, loss, upstream;
  std::vector<std::byte> workspace;

  transduct::RnntLayouts layouts() const;
  transduct::RnntPlan plan() const { return {layouts(), batch.blank, batch.options}; }
  transduct::RnntBuffers buffers();
  void run() { plan().run(buffers()); }

  /// One sample's gradient, without its padding.
  std::vector<double> gradient_of(std::size_t b);
  /// Whether one sample's results are the reference's, to the contract's precision.
  testing::AssertionResult matches_reference(std::size_t b);
  /// The same for all, and whether the padding's gradient is zero.
  testing::AssertionResult matches_reference();

 private:
  Tensor& output() { return batch.in_place ? logits : gradient; }
  std::vector<std::int64_t> rows_of(std::size_t b) const;
};

/// Runs a batch and compares it with the reference.
testing::AssertionResult is_right(const Batch& batch);
