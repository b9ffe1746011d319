// Peak reserved over peak live memory on multi-stream programs. They run on the simulated back end,
// whose streams do no work until the host waits for it: the worst case for reuse, and repeatable.
#include <cmath>
#include <cstdio>
#include <deque>
#include <list>

#include "memory/simulation.hpp"

using namespace simulation;

namespace {

constexpr double mib = 1 << 20;
constexpr unsigned seeds = 9, median = seeds / 2;

/// Runs a program, and finds its peak of live bytes: at each request, those that are held, and
/// those that are released but that the invariant does not yet free for the requesting stream.
/// Bytes have no addresses in this count, so it is what a pool with no fragmentation would reserve.
class Run {
 public:
  struct Tensor {
    Allocator* allocator;
    Block block;
    std::size_t birth;
    std::vector<std::size_t> holders;
    std::vector<Point> uses;
  };
  struct Released {
    std::size_t bytes;
    std::vector<Point> uses;
  };
  using Handle = std::list<Tensor>::iterator;

  /// With `separate`, each stream has an allocator of its own: the best that per-stream caches do.
  Run(bool opaque, bool separate, unsigned seed)
      : random(seed), machine_(opaque), separate_(separate) {}

  std::mt19937 random;
  std::size_t peak_live = 0;

  double log_uniform(double low, double high) {
    return low * std::pow(high / low, std::uniform_real_distribution()(random));
  }

  std::size_t open() {
    streams_.push_back(machine_.handle(machine_.add_stream()));
    if (separate_ || allocators_.empty()) {
      allocators_.push_back(make_allocator(
          machine_, detail::make_paged_pool(std::make_unique<SimulatedPages>(2 << 20), SIZE_MAX)));
    }
    return streams_.size() - 1;
  }
  void close(std::size_t stream) { streams_[stream] = {}; }
  Event record(std::size_t stream) { return streams_[stream].record(); }
  void wait(std::size_t stream, const Event& event) { streams_[stream].wait(event); }

  /// Keeps the host at most `depth` of these calls ahead of the device.
  void throttle(std::size_t stream, std::size_t depth) {
    in_flight_.push_back(record(stream));
    if (in_flight_.size() <= depth) return;
    in_flight_.front().synchronize();
    in_flight_.pop_front();
    ++own_waits_;
  }

  Handle allocate(double bytes, std::size_t stream) {
    auto lacking = static_cast<std::size_t>(bytes);
    total_ += lacking;
    for (auto free = released_.rbegin(); free != released_.rend() && lacking > 0; ++free) {
      const auto ordered = [&](Point use) { return machine_.happens_before(use, stream); };
      if (!std::ranges::all_of(free->uses, ordered)) continue;
      const std::size_t reused = std::min(lacking, free->bytes);
      free->bytes -= reused;
      lacking -= reused;
    }
    std::erase_if(released_, [](const Released& free) { return free.bytes == 0; });
    peak_live += lacking;
    Allocator& allocator = *allocators_[separate_ ? stream : 0];
    const Block block = allocator.allocate(static_cast<std::size_t>(bytes), streams_[stream]);
    tensors_.push_back({&allocator, block, stream, {stream}, {machine_.enqueue(stream)}});
    return std::prev(tensors_.end());
  }

  /// Passes a finished tensor from its stream to another.
  void hand_over(Handle tensor, std::size_t to) {
    wait(to, record(tensor->birth));
    tensor->allocator->share(tensor->block, streams_[to]);
    tensor->holders.push_back(to);
    drop(tensor, tensor->birth);
  }

  /// Queues a last use, and releases.
  void release(Handle tensor, std::size_t stream) {
    tensor->uses.push_back(machine_.enqueue(stream));
    drop(tensor, stream);
  }

  void drop(Handle tensor, std::size_t stream) {
    tensor->allocator->release(tensor->block, streams_[stream]);
    std::erase(tensor->holders, stream);
    if (!tensor->holders.empty()) return;
    released_.push_back({tensor->block.nbytes, tensor->uses});
    tensors_.erase(tensor);
  }

  std::size_t peak_reserved() const {
    std::size_t bytes = 0;
    for (const auto& allocator : allocators_) bytes += allocator->stats().peak_reserved;
    return bytes;
  }

  /// Bytes of pages moved, for each byte allocated.
  double moved() const {
    return static_cast<double>(allocators_[0]->stats().moved) / static_cast<double>(total_);
  }

  /// The host's waits that the program did not ask for.
  std::size_t added_waits() const {
    return machine_.host_waits - own_waits_ + allocators_[0]->stats().waits;
  }

  ~Run() { machine_.run_all(); }

 private:
  Machine machine_;
  bool separate_;
  std::vector<Stream> streams_;
  std::vector<std::unique_ptr<Allocator>> allocators_;
  std::list<Tensor> tensors_;
  std::vector<Released> released_;
  std::size_t total_ = 0;
  std::deque<Event> in_flight_;
  std::size_t own_waits_ = 0;
};

/// A bounded queue of 16 items between two streams. The consumer makes a result of each.
void producer_and_consumer(Run& run) {
  const std::size_t producer = run.open(), consumer = run.open();
  std::deque<Event> consumed;
  for (int step = 0; step < 2000; ++step) {
    if (consumed.size() == 16) {
      run.wait(producer, consumed.front());
      consumed.pop_front();
    }
    const double bytes = run.log_uniform(mib / 4, 64 * mib);
    const auto item = run.allocate(bytes, producer);
    run.hand_over(item, consumer);
    const auto result = run.allocate(bytes / 2, consumer);
    run.release(item, consumer);
    run.release(result, consumer);
    consumed.push_back(run.record(consumer));
    run.throttle(consumer, 32);
  }
}

/// The next batch loads while 24 layers run forward and backward on this one.
void prefetch_and_compute(Run& run) {
  const std::size_t prefetch = run.open(), compute = run.open();
  auto next = run.allocate(16 * mib, prefetch);
  for (int step = 0; step < 200; ++step) {
    const auto batch = next;
    const auto bytes = static_cast<double>(batch->block.nbytes);
    run.hand_over(batch, compute);
    next = run.allocate(run.log_uniform(8 * mib, 40 * mib), prefetch);
    std::vector<Run::Handle> saved;
    for (int layer = 0; layer < 24; ++layer) {
      const auto scratch = run.allocate(bytes * 2, compute);
      saved.push_back(run.allocate(bytes * (layer % 3 + 1) / 2, compute));
      run.release(scratch, compute);
    }
    auto gradient = run.allocate(bytes, compute);
    for (; !saved.empty(); saved.pop_back()) {
      const auto earlier_gradient = run.allocate(bytes, compute);
      run.release(gradient, compute);
      gradient = earlier_gradient;
      run.release(saved.back(), compute);
    }
    run.release(gradient, compute);
    run.release(batch, compute);
    run.throttle(compute, 2);
  }
  run.release(next, prefetch);
}

/// Each request gets a stream, four at a time, and hands its result to the main one.
void short_lived_streams(Run& run) {
  const std::size_t main = run.open();
  for (int request = 0; request < 300; ++request) {
    const std::size_t stream = run.open();
    std::vector<Run::Handle> work(8);
    for (auto& tensor : work) tensor = run.allocate(run.log_uniform(mib / 16, 64 * mib), stream);
    const auto result = run.allocate(run.log_uniform(1024, mib), stream);
    for (const auto& tensor : work) run.release(tensor, stream);
    run.hand_over(result, main);
    run.release(result, main);
    run.close(stream);
    run.throttle(main, 3);
  }
}

/// Features on a loader stream, then the joiner, the logits, the loss and their gradients.
void librispeech_batches(Run& run) {
  // The quantiles of the frame counts of train-clean-100, and its labels per frame.
  const double frames[] = {31, 105, 284, 343, 382, 432, 680};
  const double shares[] = {0.05, 0.2, 0.25, 0.25, 0.2, 0.05};
  std::piecewise_constant_distribution length(std::begin(frames), std::end(frames), shares);
  std::normal_distribution labels_per_frame(0.215, 0.04);
  constexpr int batch = 30, mels = 80, subsampling = 4, hidden = 512, symbols = 500;
  constexpr int float_bytes = 4, workspace_bytes_per_cell = 24;
  const std::size_t loader = run.open(), compute = run.open();
  for (int step = 0; step < 300; ++step) {
    double cells = 0, longest = 0;
    for (int utterance = 0; utterance < batch; ++utterance) {
      const double t = length(run.random);
      cells += t * (1 + t * std::max(0.0, labels_per_frame(run.random)));
      longest = std::max(longest, t);
    }
    const auto features = run.allocate(batch * longest * subsampling * mels * float_bytes, loader);
    run.hand_over(features, compute);
    const auto encoded = run.allocate(batch * longest * hidden * float_bytes, compute);
    const auto joined = run.allocate(cells * hidden * float_bytes, compute);
    const auto logits = run.allocate(cells * symbols * float_bytes, compute);
    const auto workspace = run.allocate(cells * workspace_bytes_per_cell, compute);
    const auto logit_gradient = run.allocate(cells * symbols * float_bytes, compute);
    for (const auto& tensor : {workspace, logits}) run.release(tensor, compute);
    const auto joined_gradient = run.allocate(cells * hidden * float_bytes, compute);
    for (const auto& tensor : {logit_gradient, joined, joined_gradient, encoded, features}) {
      run.release(tensor, compute);
    }
    run.throttle(compute, 2);
  }
}

void report(const char* name, void (*program)(Run&)) {
  for (const bool opaque : {false, true}) {
    std::vector<double> shared, separate, live, moved;
    std::size_t waits = 0;
    for (unsigned seed = 1; seed <= seeds; ++seed) {
      Run ours(opaque, false, seed), theirs(opaque, true, seed);
      program(ours);
      program(theirs);
      live.push_back(static_cast<double>(ours.peak_live));
      shared.push_back(static_cast<double>(ours.peak_reserved()) / live.back());
      separate.push_back(static_cast<double>(theirs.peak_reserved()) / live.back());
      moved.push_back(100 * ours.moved());
      waits += ours.added_waits();
    }
    for (auto* values : {&shared, &separate, &live, &moved}) std::ranges::sort(*values);
    std::printf("%-22s %-7s %9.0f %8.3f %7.3f %12.3f %7.1f %6zu\n", name, opaque ? "CUDA" : "host",
                live[median] / mib, shared[median], shared.back(), separate[median], moved[median],
                waits);
  }
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape)
  std::puts("Peak reserved over peak live (target: 1.15), 9 seeds");
  std::puts(
      "trace                  streams  live MiB   median   worst   per stream moved %  waits");
  report("producer, consumer", producer_and_consumer);
  report("prefetch, compute", prefetch_and_compute);
  report("short-lived streams", short_lived_streams);
  report("LibriSpeech batches", librispeech_batches);
}
