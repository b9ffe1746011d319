#include "contract/batch.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "contract/family.hpp"

using namespace transduct;
using std::int64_t;

namespace {

int64_t count(const std::vector<int64_t>& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

int64_t batch_size(const Batch& batch) { return static_cast<int64_t>(batch.samples.size()); }
int64_t width(const Sample& sample) { return static_cast<int64_t>(sample.labels.size()) + 1; }

int64_t columns(const Batch& batch) {
  int64_t most = 1;
  for (const Sample& sample : batch.samples) most = std::max(most, width(sample));
  return most + batch.padding;
}

std::vector<int64_t> logits_shape(const Batch& batch) {
  int64_t frames = 0, cells = 0;
  for (const Sample& sample : batch.samples) {
    frames = std::max<int64_t>(frames, sample.frames);
    cells += sample.frames * width(sample);
  }
  if (batch.packed) return {cells, batch.symbols};
  return {batch_size(batch), frames + batch.padding, columns(batch), batch.symbols};
}

DType real_dtype(const Batch& batch) {
  return batch.dtype == DType::float64 ? DType::float64 : DType::float32;
}

bool close(double got, double expected, double tolerance) {
  if (std::isnan(expected)) return std::isnan(got);
  return got == expected || (std::isfinite(expected) && std::abs(got - expected) <= tolerance);
}

}  // namespace

Sample& Batch::add(std::mt19937& random, int frames, int labels, double deviation) {
  Sample& sample = samples.emplace_back(Sample{frames, std::vector<int>(labels)});
  const int tokens = symbols - static_cast<int>(options.durations.size());
  const int blanks =
      static_cast<int>(options.big_blank_durations.size()) + (options.allow_blank_label ? 0 : 1);
  for (int& label : sample.labels) {
    label = (blank + tokens + 1 + static_cast<int>(random() % (tokens - blanks))) % tokens;
  }
  sample.is_windowed = windowed;
  for (int u = 0; u < labels && windowed; ++u) {
    const int first = frames * u / labels - static_cast<int>(random() % 4);
    sample.windows.emplace_back(first, first + static_cast<int>(random() % 12));
  }
  sample.logits.resize(static_cast<std::size_t>(frames) * (labels + 1) * symbols);
  std::normal_distribution<double> normal;
  if (deviation > 0) {
    for (double& x : sample.logits) x = normal(random) * deviation;
  }
  return sample;
}

Batch random_variant(std::mt19937& random, int symbols) {
  const auto chance = [&](int one_in) { return random() % one_in == 0; };
  Batch batch{.symbols = symbols, .is_variant = true};
  RnntOptions& options = batch.options;
  options.fastemit_lambda = chance(2) ? 0.25 : 0;
  options.delay_penalty = chance(3) ? 0.1 : 0;
  if (chance(4)) {
    options.durations = chance(2) ? std::vector<int64_t>{0, 1, 2} : std::vector<int64_t>{3, 1};
    options.allow_blank_label = chance(4);
  } else if (chance(4)) {
    options.big_blank_durations = {2, 5};
  } else {
    options.topology = static_cast<Topology>(random() % 3);
    options.hat = chance(2);
    options.allow_blank_label = !options.hat && chance(4);
    batch.windowed = chance(2);
  }
  const auto below = static_cast<int>(options.big_blank_durations.size());
  const int tokens = symbols - static_cast<int>(options.durations.size());
  options.sigma = tokens < symbols || below > 0 ? 0.05 : 0;
  batch.blank = chance(3) ? tokens - 1
                          : below + (chance(2) ? 0 : static_cast<int>(random() % (tokens - below)));
  return batch;
}

Tensor::Tensor(DType dtype, std::vector<int64_t> extents, Order order, double fill)
    : layout{dtype, std::move(extents), {}, device_under_test()} {
  const auto& shape = layout.shape;
  const auto size = static_cast<int64_t>(size_of(dtype));
  layout.strides.resize(shape.size());
  int64_t stride = 1, reach = 0;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    const std::size_t axis = order == Order::transposed ? i : shape.size() - 1 - i;
    layout.strides[axis] = order == Order::reversed ? -stride : stride;
    reach += stride * (shape[axis] - 1);
    stride = stride * shape[axis] + (order == Order::gaps ? 3 : 0);
  }
  if (count(shape) == 0) return;
  origin_ = size * (order == Order::reversed ? reach : order == Order::gaps ? 1 : 0);
  bytes.resize((reach + (order == Order::gaps ? 2 : 1)) * size);
  for (std::size_t i = 0; i < bytes.size(); i += size) write_element(dtype, &bytes[i], fill);
}

std::byte* Tensor::address(int64_t index) {
  int64_t offset = 0;
  for (std::size_t axis = layout.shape.size(); axis-- > 1; index /= layout.shape[axis]) {
    offset += index % layout.shape[axis] * layout.strides[axis];
  }
  return data() +
         (offset + index * layout.strides[0]) * static_cast<int64_t>(size_of(layout.dtype));
}

void Tensor::set(int64_t index, double value) {
  write_element(layout.dtype, address(index), value);
}
double Tensor::get(int64_t index) { return read_element(layout.dtype, address(index)); }

Tensors::Tensors(const Batch& given)
    : batch(given),
      logits(given.dtype, logits_shape(given), given.order, std::nan("")),
      gradient(given.float32_gradient ? DType::float32 : given.dtype, logits_shape(given),
               given.gradient_order, 7),
      targets(given.integer_dtype, {batch_size(given), columns(given) - 1}, given.order, -1),
      logit_lengths(given.integer_dtype, {batch_size(given)}, given.order, 0),
      target_lengths(DType::int64, {batch_size(given)}, given.gradient_order, 0),
      windows(given.integer_dtype, {batch_size(given), columns(given) - 1, 2}, given.order, -1),
      loss(real_dtype(given), {batch_size(given)}, Order::row_major, 7),
      upstream(real_dtype(given), {batch_size(given)}, Order::row_major, 1) {
  for (int64_t b = 0; b < batch_size(batch); ++b) {
    Sample& sample = batch.samples[b];
    logit_lengths.set(b, sample.frames);
    target_lengths.set(b, static_cast<double>(sample.labels.size()));
    if (!batch.upstream.empty()) upstream.set(b, batch.upstream[b]);
    int64_t slot = b * targets.layout.shape[1];
    for (std::size_t u = 0; u < sample.windows.size(); ++u) {
      windows.set(2 * (slot + static_cast<int64_t>(u)), sample.windows[u].first);
      windows.set(2 * (slot + static_cast<int64_t>(u)) + 1, sample.windows[u].second);
    }
    for (const int label : sample.labels) targets.set(slot++, label);
    auto x = sample.logits.begin();
    for (const int64_t row : rows_of(b)) {
      for (int v = 0; v < batch.symbols; ++v, ++x) {
        *x = rounded(batch.dtype, *x);
        logits.set(row * batch.symbols + v, *x);
      }
    }
  }
  if (batch.host_integers) {
    for (Tensor* tensor : {&targets, &logit_lengths, &target_lengths, &windows})
      tensor->layout.device = {};
  }
}

std::vector<int64_t> Tensors::rows_of(std::size_t b) const {
  const auto& shape = logits.layout.shape;
  const Sample& sample = batch.samples[b];
  int64_t first = 0;
  for (std::size_t i = 0; i < b; ++i) {
    first += batch.packed ? batch.samples[i].frames * width(batch.samples[i]) : shape[1] * shape[2];
  }
  std::vector<int64_t> rows;
  for (int t = 0; t < sample.frames; ++t) {
    for (int u = 0; u < width(sample); ++u) {
      rows.push_back(first + t * (batch.packed ? width(sample) : shape[2]) + u);
    }
  }
  return rows;
}

RnntLayouts Tensors::layouts() const {
  return {logits.layout,
          targets.layout,
          logit_lengths.layout,
          target_lengths.layout,
          batch.in_place ? logits.layout : gradient.layout,
          batch.windowed ? std::optional(windows.layout) : std::nullopt};
}

RnntBuffers Tensors::buffers() {
  workspace.resize(plan().workspace_size(), std::byte{0xFF});  // NaN, as doubles.
  return {logits.data(),
          targets.data(),
          logit_lengths.data(),
          target_lengths.data(),
          loss.data(),
          output().data(),
          batch.upstream.empty() ? nullptr : upstream.data(),
          workspace.data(),
          workspace.size(),
          batch.windowed ? windows.data() : nullptr};
}

std::vector<double> Tensors::gradient_of(std::size_t b) {
  std::vector<double> values;
  for (const int64_t row : rows_of(b)) {
    for (int v = 0; v < batch.symbols; ++v) values.push_back(output().get(row * batch.symbols + v));
  }
  return values;
}

testing::AssertionResult Tensors::matches_reference(std::size_t b) {
  const int blank = (batch.blank + batch.symbols) % batch.symbols;
  const Expected expected =
      batch.is_variant || batch.windowed
          ? Family(batch.samples[b], batch.symbols, blank, batch.options).expected()
          : reference(batch.samples[b], batch.symbols, blank, batch.options);
  const bool exact = batch.dtype == DType::float64;
  const double cost = loss.get(static_cast<int64_t>(b));
  if (!close(cost, expected.cost,
             (exact ? 1e-13 : 1e-6) * std::max(std::abs(expected.cost), 1.0))) {
    return testing::AssertionFailure()
           << "sample " << b << " costs " << cost << ", not " << expected.cost;
  }
  const DType dtype = output().layout.dtype;
  const double half_ulp = dtype == DType::bfloat16  ? 0x1p-8
                          : dtype == DType::float16 ? 0x1p-11
                          : dtype == DType::float32 ? 0x1p-24
                                                    : 0;
  const double scale = upstream.get(static_cast<int64_t>(b));
  const auto got = gradient_of(b);
  for (std::size_t i = 0; i < got.size(); ++i) {
    const double wanted = expected.gradient[i] * scale;
    const double tolerance = (exact ? 1e-10 : 5e-6) * std::abs(scale) + half_ulp * std::abs(wanted);
    if (!close(got[i], wanted, tolerance)) {
      return testing::AssertionFailure()
             << "sample " << b << ", cell " << i / batch.symbols << ", symbol " << i % batch.symbols
             << ": gradient " << got[i] << ", not " << wanted;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult Tensors::matches_reference() {
  std::vector<bool> is_cell(count(logits.layout.shape) / batch.symbols);
  for (std::size_t b = 0; b < batch.samples.size(); ++b) {
    if (auto result = matches_reference(b); !result) return result;
    for (const int64_t row : rows_of(b)) is_cell[row] = true;
  }
  for (int64_t i = 0; i < count(logits.layout.shape); ++i) {
    if (!is_cell[i / batch.symbols] && output().get(i) != 0) {
      return testing::AssertionFailure() << "padding element " << i << " is " << output().get(i);
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult is_right(const Batch& batch) {
  Tensors tensors(batch);
  tensors.run();
  return tensors.matches_reference();
}
