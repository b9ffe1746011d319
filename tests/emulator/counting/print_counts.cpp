// Prints the counts of docs/benchmarks/cuda.md. With --kernels, each row is also split by kernel.
#include <cstdio>
#include <string_view>

#include "emulator/counting/step.hpp"

namespace {

using namespace counting;

double in_units(std::int64_t count, double unit) { return static_cast<double>(count) / unit; }

void print_row(const char* name, std::int64_t symbols, bool trained, bool captured, bool split) {
  const Sizes sizes = documented(symbols);
  Step step(sizes, Method::modelled);
  step.fill(trained);
  const Costs costs = captured ? step.capture()() : step.eager();
  const Cost total = costs.total();
  const Outcome outcome = step.take_outcome();
  const double percent = in_units(sizes.cells(), 100);
  std::printf("| %s | %ld | %.1f %% | %.1f %% | %d | %d | %d | %.2f | %.0f |\n", name, symbols,
              in_units(std::ssize(outcome.exact), percent),
              in_units(std::ssize(outcome.kept), percent), total.launches, total.empty_launches,
              costs.waits, in_units(total.bytes, 1e9), in_units(2 * total.multiply_adds, 1e9));
  for (const Cost& cost : split ? costs.by_kernel() : std::vector<Cost>{}) {
    std::printf("| - %s | | | | %d | %d | | %.3f | %.0f |\n", cost.name.c_str(), cost.launches,
                cost.empty_launches, in_units(cost.bytes, 1e9),
                in_units(2 * cost.multiply_adds, 1e9));
  }
  std::fflush(stdout);
}

void print_forward() {
  Sizes sizes = documented(1024);
  ++sizes.hidden;
  Step step(sizes, Method::queued);
  step.fill(true);
  std::printf("\nForward alone, with every input copied: %d launches\n",
              step.forward().total().launches);
}

void print_bank_conflicts() {
  Step step(for_banks, Method::computed);
  step.fill(true);
  std::puts(
      "\n| Kernel, on a small batch | Passes over the banks | More, for conflicts "
      "|\n|---|---|---|");
  for (const Cost& cost : step.eager().by_kernel()) {
    if (cost.bank_passes == 0) continue;
    std::printf("| %s | %ld | %ld |\n", cost.name.c_str(), cost.bank_passes, cost.bank_conflicts);
  }
}

}  // namespace

int main(int count, char** arguments) {
  const bool split = count == 2 && std::string_view(arguments[1]) == "--kernels";
  if (count > 1 && !split) {
    std::fputs("usage: print_counts [--kernels]\n", stderr);
    return 2;
  }
  std::puts(
      "| Step | V | Exact | Kept | Launches | Empty | Host waits | GB | GFLOP |\n"
      "|---|---|---|---|---|---|---|---|---|");
  constexpr std::int64_t vocabularies[] = {1024, 8198};
  for (const auto symbols : vocabularies) print_row("Trained", symbols, true, false, split);
  for (const auto symbols : vocabularies) print_row("Untrained", symbols, false, false, split);
  for (const auto symbols : vocabularies)
    print_row("Trained, captured", symbols, true, true, split);
  print_forward();
  print_bank_conflicts();
}
