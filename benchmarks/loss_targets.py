"""The CPU loss beside each of its speed, memory and precision targets. Needs about 12 GB."""

import random
from collections.abc import Iterator
from dataclasses import replace

import torch
from targets import Figure, print_figures

from transduct._cli.bench.measure import Contender, Host, measure
from transduct._cli.bench.torch_contenders import Inputs, contenders
from transduct._cli.bench.workloads import WARM_UP, WORKLOADS, Workload
from transduct._runtime.machine import describe_machine
from transduct.torch import rnnt_loss


def medians(steps: list[Contender], repeats: int) -> dict[str, float]:
    return {result.name: result.median for result in measure(steps, repeats, Host())}


def zero_padding(workload: Workload, padded: torch.Tensor) -> Contender:
    """As much memset as the padding is large."""
    region = torch.ones(padded.numel() - workload.cells * workload.symbols)
    return Contender("zero", region.zero_)


def against_a_copy(name: str) -> Iterator[Figure]:
    workload = WORKLOADS[name]
    inputs = Inputs(workload, "float32", "cpu")
    halves = Inputs(workload, "bfloat16", "cpu", check=False)
    steps = [
        *inputs.copies(),
        zero_padding(workload, inputs.padded),
        inputs.ours("packed", inputs.packed),
        inputs.ours("padded", inputs.padded),
        inputs.ours("in place", inputs.packed, inplace=True),
        halves.ours("bfloat16", halves.packed),
    ]
    results = {result.name: result for result in measure(steps, 15, Host())}
    copy = min(result.median for key, result in results.items() if key.startswith("copy"))
    packed, cells = results["packed"], workload.cells
    yield f"{name} packed / copy ({copy * 1e3:.0f} ms)", packed.median / copy, "<=", 2
    padded = results["padded"].median - results["zero"].median
    yield f"{name} (padded - zeroing) / copy", padded / copy, "<=", 2
    yield f"{name} bfloat16 / float32", results["bfloat16"].median / packed.median, "<=", 1
    if name == "libri8":  # `wide` has so few cells that one huge page is 83 bytes for each.
        yield f"{name} bytes a cell, in place", results["in place"].peak_bytes / cells, "<=", 48
        extra = packed.peak_bytes - inputs.packed.nbytes
        yield f"{name} bytes a cell beyond one gradient", extra / cells, "<=", 48
    yield f"{name} loss error", packed.loss_error, "<=", 1e-6
    yield f"{name} gradient error", packed.gradient_error, "<=", 5e-6


def short_rows() -> Iterator[Figure]:
    inputs = Inputs(WORKLOADS["chars"], "float32", "cpu", check=False)
    ours, softmax = medians([inputs.ours("", inputs.packed), inputs.log_softmax()], 41).values()
    yield f"chars / log_softmax ({softmax * 1e3:.1f} ms)", ours / softmax, "<=", 0.6


def two_threads(workload: Workload) -> Iterator[Figure]:
    inputs = Inputs(workload, "float32", "cpu", check=False)
    ours, before = inputs.ours("", inputs.packed), torch.get_num_threads()
    teams = [replace(ours, name=str(n), reset=lambda n=n: torch.set_num_threads(n)) for n in (1, 2)]
    one, two = medians(teams, 61).values()
    torch.set_num_threads(before)
    yield f"{workload.name} speed-up on two threads", one / two, ">=", 1.6


def ten_times() -> Iterator[Figure]:
    small = Inputs(WORKLOADS["libri8"], "float32", "cpu", check=False)
    integers = [torch.cat([tensor] * 10) for tensor in small.integers]
    large = small.autograd(
        "large",
        lambda x, *_: rnnt_loss(x, *integers, 0, reduction="none"),
        small.packed.repeat(10, 1),
    )
    # Where the first step is slow, page faults are the cause, so warm steps are timed anyway.
    once, tenfold = (
        r.median for r in measure([small.ours("", small.packed), large], 5, Host(), 60)
    )
    yield "time a cell at ten times libri8, change", abs(tenfold / once / 10 - 1), "<=", 0.2


def growing_batches() -> Iterator[Figure]:
    """The previous gradient lives until the next backward, as a leaf's `.grad` does."""
    shapes, rng = WORKLOADS["libri30"].shapes, random.Random(0)
    batches = [Workload("", tuple(rng.sample(shapes, 1 + i // 4)), 500) for i in range(40)]
    memory = torch.randn(max(batch.cells for batch in batches), 500)
    meter = Host()
    before, held = meter.start_peak(), []
    for batch in batches:
        logits = memory[: batch.cells].requires_grad_()
        loss = rnnt_loss(logits, *map(torch.from_numpy, batch.integers), 0)
        held.clear()
        held.extend(torch.autograd.grad(loss, logits))
    yield "growing batches, peak / largest", (meter.peak() - before) / memory.nbytes, "<=", 1.25


def main() -> int:
    print("{cpu}, {instruction_set}, {threads} threads".format(**describe_machine()))
    measure(contenders(WARM_UP, "float32", False, "cpu", peers=True), 1, Host())
    groups = (
        against_a_copy("libri8"),
        against_a_copy("wide"),
        short_rows(),
        two_threads(WORKLOADS["chars"]),
        two_threads(Workload("(1500, 300), V=28", ((1500, 300),), 28)),
        ten_times(),
        growing_batches(),
    )
    return print_figures(groups)


if __name__ == "__main__":
    raise SystemExit(main())
