"""The loss on stored logits. It writes docs/benchmarks/loss.md; `growth` needs about 12 GB."""

import random
from collections.abc import Iterator
from dataclasses import replace

import torch
from loss_jax import in_jax
from loss_variants import on_cuda, variants
from runner import Page, by_torch_operators, error, megabytes, milliseconds, number, run
from targets import Figure

from transduct._cli.bench.measure import Contender, Host, Result
from transduct._cli.bench.torch_contenders import Inputs
from transduct._cli.bench.workloads import WARM_UP, WORKLOADS, Workload
from transduct.torch import rnnt_loss

PACKED, IN_PLACE, PADDED = "transduct", "transduct, in place", "transduct, padded"
BFLOAT16, OPERATORS = "transduct, bfloat16", "transduct, by PyTorch's operators"
TORCHAUDIO = "torchaudio (padded)"


def measure_all(page: Page, workload: Workload) -> tuple[dict[str, Result], float, float]:
    """The losses' results, and the seconds to copy the logits and to zero their padding."""
    inputs = Inputs(workload, "float32", "cpu")
    halves = Inputs(workload, "bfloat16", "cpu", check=False)
    copies = inputs.copies()
    padding = torch.ones(inputs.padded.numel() - inputs.packed.numel())
    steps = [
        *copies,
        Contender("zero", padding.zero_),
        inputs.ours(PACKED, inputs.packed),
        inputs.ours(IN_PLACE, inputs.packed, inplace=True),
        inputs.ours(PADDED, inputs.padded),
        halves.ours(BFLOAT16, halves.packed),
        by_torch_operators(inputs.ours(OPERATORS, inputs.packed)),
        *inputs.peers(),
    ]
    results = page.measure(steps, 9, patience=1.5)
    copy = min(results.pop(step.name).median for step in copies)
    return results, copy, results.pop("zero").median


def bars(
    workload: Workload, results: dict[str, Result], copy: float, zeroing: float
) -> Iterator[Figure]:
    name, packed, operators = workload.name, results[PACKED], results[OPERATORS]
    for route, result in (("kernels", packed), ("operators", operators)):
        yield f"{name} loss error, {route}", result.loss_error, "<=", 1e-6
        yield f"{name} gradient error, {route}", result.gradient_error, "<=", 5e-6
    if name == "chars":  # Its short rows are bound by arithmetic.
        return
    yield f"{name} packed / copy", packed.median / copy, "<=", 2
    yield f"{name} (padded - zeroing) / copy", (results[PADDED].median - zeroing) / copy, "<=", 2
    yield f"{name} bfloat16 / float32", results[BFLOAT16].median / packed.median, "<=", 1
    if name != "libri8":  # `wide` has so few cells that one huge page is 83 bytes for each.
        return
    cells, gradient = workload.cells, 4 * workload.cells * workload.symbols
    yield "bytes a cell, in place", results[IN_PLACE].peak_bytes / cells, "<=", 48
    yield "bytes a cell beyond one gradient", (packed.peak_bytes - gradient) / cells, "<=", 48
    yield "operators: MB beyond one gradient", (operators.peak_bytes - gradient) / 1e6, "<=", 64
    if TORCHAUDIO in results:
        yield "torchaudio / operators", results[TORCHAUDIO].median / operators.median, ">=", 10


def peers(page: Page) -> Iterator[Figure]:
    measure_all(page, WARM_UP)
    rows = []
    for name in ("libri8", "wide", "chars"):
        workload = replace(WARM_UP, name=name) if page.smoke else WORKLOADS[name]
        results, copy, zeroing = measure_all(page, workload)
        yield from bars(workload, results, copy, zeroing)
        if name == "libri8":
            page.plot("plot", "The loss, forward plus backward, on libri8", list(results.values()))
        rows += [
            [
                f"`{name}`" * (x.name == PACKED),
                x.name,
                milliseconds(x),
                number(x.median / copy),
                megabytes(x),
                error(x.loss_error),
                error(x.gradient_error),
            ]
            for x in results.values()
            if name == "libri8" or x.name not in (PADDED, BFLOAT16, OPERATORS)
        ]
    heading = "Workload", "Loss", "ms", "Copies", "Peak MB", "Loss error", "Gradient error"
    page.table("peers", heading, rows)


def threads(page: Page) -> Iterator[Figure]:
    before, rows = torch.get_num_threads(), []
    for workload in (WORKLOADS["chars"], Workload("One of (1500, 300), V=28", ((1500, 300),), 28)):
        inputs = Inputs(WARM_UP if page.smoke else workload, "float32", "cpu", check=False)
        steps = [inputs.ours("", inputs.packed)] * 2 + [inputs.log_softmax()]
        teams = [
            replace(step, name=str(i), reset=lambda n=count: torch.set_num_threads(n))
            for i, (step, count) in enumerate(zip(steps, (1, 2, 2), strict=True))
        ]
        one, two, softmax = page.measure(teams, 41).values()
        torch.set_num_threads(before)
        rows.append([workload.name, *map(milliseconds, (one, two, softmax))])
        yield f"{workload.name}: two threads' speed-up", one.median / two.median, ">=", 1.6
        if workload.name == "chars":
            yield "chars / log_softmax", two.median / softmax.median, "<=", 0.6
    heading = "Batch", "One thread, ms", "Two threads, ms", "`log_softmax` alone, on two, ms"
    page.table("threads", heading, rows)


def ten_times(page: Page) -> Iterator[Figure]:
    small = Inputs(WARM_UP if page.smoke else WORKLOADS["libri8"], "float32", "cpu", check=False)
    integers = [torch.cat([tensor] * 10) for tensor in small.integers]
    large = small.autograd(
        "large",
        lambda x, *_: rnnt_loss(x, *integers, 0, reduction="none"),
        small.packed.repeat(10, 1),
    )
    # Where the first step is slow, page faults are the cause, so warm steps are timed anyway.
    once, tenfold = (
        x.median for x in page.measure([small.ours("", small.packed), large], 5, 60).values()
    )
    yield "time a cell at ten times libri8, change", abs(tenfold / once / 10 - 1), "<=", 0.2


def growing_batches(page: Page) -> Iterator[Figure]:
    """The previous gradient lives until the next backward, as a leaf's `.grad` does."""
    shapes, rng = WORKLOADS["libri30"].shapes, random.Random(0)
    batches = [
        Workload("", tuple(rng.sample(shapes, 1 + i // 4)), 500)
        for i in range(1 if page.smoke else 40)
    ]
    memory = torch.randn(max(batch.cells for batch in batches), 500)
    meter = Host()
    before, held = meter.start_peak(), []
    for batch in batches:
        logits = memory[: batch.cells].requires_grad_()
        loss = rnnt_loss(logits, *map(torch.from_numpy, batch.integers), 0)
        held.clear()
        held.extend(torch.autograd.grad(loss, logits))
    yield "growing batches, peak / largest", (meter.peak() - before) / memory.nbytes, "<=", 1.25


def growth(page: Page) -> Iterator[Figure]:
    yield from ten_times(page)
    yield from growing_batches(page)


if __name__ == "__main__":
    timed = {"peers": peers, "threads": threads, "variants": variants, "jax": in_jax}
    checks = {"growth": growth, "variants-on-cuda": on_cuda}
    raise SystemExit(run("loss", ["torch", "torchaudio", "jax"], timed, checks))
