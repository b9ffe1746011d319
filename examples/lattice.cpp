// Forward and backward apart, on pruned logits; then the occupancy and the best path.
#include <cstdio>
#include <vector>

#include "transduct/transduct.hpp"

int main() {
  using namespace transduct;
  // Of the 3 columns of the lattice, each frame has logits for 2, from its start on.
  constexpr std::int64_t frames = 3, labels = 2, range = 2, symbols = 5, blank = 0;
  const std::int32_t targets[] = {1, 2}, starts[] = {0, 0, 1};
  const std::int32_t logit_length = frames, target_length = labels;
  std::vector<float> logits(frames * range * symbols), gradient(logits.size());
  logits[1 * range * symbols + targets[0]] = 1;  // Frame 1 favours the first label.

  const RnntLayouts layouts{.logits = {DType::float32, {1, frames, range, symbols}},
                            .targets = {DType::int32, {1, labels}},
                            .logit_lengths = {DType::int32, {1}},
                            .target_lengths = {DType::int32, {1}},
                            .range_starts = Layout{DType::int32, {1, frames}}};
  const RnntPlan sum(layouts, blank), best(layouts, blank, {.best_path = true});
  std::vector<std::byte> saved(std::max(sum.workspace_size(), best.workspace_size()));
  float loss = 0;
  const RnntBuffers buffers{.logits = logits.data(),
                            .targets = targets,
                            .logit_lengths = &logit_length,
                            .target_lengths = &target_length,
                            .loss = &loss,
                            .gradient = gradient.data(),
                            .workspace = saved.data(),
                            .workspace_size = saved.size(),
                            .range_starts = starts};

  sum.forward(buffers);
  float occupancy[frames][labels + 1];
  sum.read_lattices(buffers, {.frames = frames, .columns = labels + 1, .occupancy = occupancy});
  sum.backward(buffers);
  std::printf("loss %.4f, occupancy %.4f, ", loss, occupancy[1][0]);

  best.forward(buffers);
  std::int64_t emitted[labels];
  best.read_lattices(buffers, {.label_frames = emitted});
  std::printf("labels at frames %d and %d\n", static_cast<int>(emitted[0]),
              static_cast<int>(emitted[1]));
}
