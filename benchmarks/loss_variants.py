"""The loss's variants beside the plain loss, and the pruned pipeline beside fast_rnnt's."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from runner import Page, milliseconds
from targets import Figure
from torch import Tensor

from transduct import k2
from transduct._cli.bench.devices import Gpu
from transduct._cli.bench.measure import Contender, Result, measure
from transduct._cli.bench.torch_contenders import Inputs, import_peer
from transduct._cli.bench.workloads import WARM_UP, WORKLOADS, Workload
from transduct.torch import multiblank_loss, rnnt_loss, tdt_loss

PIPELINE = "pruned pipeline, "


def losses(workload: Workload, device: str) -> list[Contender]:
    """The plain loss, and then each variant."""
    inputs = Inputs(workload, "float32", device, check=False)
    targets, frames, labels = inputs.integers
    targets.clamp_(max=workload.symbols - 5)  # Clear of the big blanks and the blank above them.
    centres = torch.arange(targets.shape[1], device=device) * frames[:, None] // labels[:, None]
    wide, narrow = (torch.stack([centres - reach, centres + reach], 2) for reach in (1000, 15))
    plain = partial(rnnt_loss, blank=0, reduction="none")
    cases = {
        "plain": plain,
        "FastEmit": partial(plain, fastemit_lambda=0.01),
        "delay penalty": partial(plain, delay_penalty=0.003),
        "modified": partial(plain, topology="modified"),
        "constrained": partial(plain, topology="constrained"),
        "HAT": partial(plain, hat=True),
        "windows that allow all": partial(plain, windows=wide),
        "windows of 31 frames": partial(plain, windows=narrow),
        "multi-blank, 2 4 8": partial(
            multiblank_loss, big_blank_durations=[2, 4, 8], blank=-1, sigma=0.05, reduction="none"
        ),
    }
    steps = [inputs.autograd(name, loss, inputs.packed) for name, loss in cases.items()]
    tdt = partial(tdt_loss, durations=range(5), blank=0, sigma=0.05, reduction="none")
    steps.append(
        inputs.autograd("TDT, 0 to 4", tdt, torch.cat([inputs.packed, inputs.packed[:, :5]], 1))
    )
    return steps


def pipelines(workload: Workload, device: str) -> list[Contender]:
    """Ours, and fast_rnnt's if it is installed. Given tensors stand in for the joiner."""
    batch, length, columns, symbols = workload.padded_shape
    targets, frames, labels = (
        torch.from_numpy(x).to(device, torch.int64) for x in workload.integers
    )
    boundary = torch.stack([0 * labels, 0 * frames, labels, frames], 1)
    shapes = (
        (length, symbols),
        (columns, symbols),
        (length, 512),
        (columns, 512),
        (length, 5, symbols),
    )
    floats = [torch.randn(batch, *shape, device=device) for shape in shapes]
    upstream = torch.randn(batch, length, 5, 512, device=device)

    def step(library: Any) -> tuple[Tensor, ...]:
        leaves = am, lm, encoded, predicted, logits = [x.detach().requires_grad_() for x in floats]
        simple, arcs = library.rnnt_loss_smoothed(
            lm, am, targets, 0, 0.25, 0.0, boundary, reduction="sum", return_grad=True
        )
        ranges = library.get_rnnt_prune_ranges(*arcs, boundary, 5)
        pruned = library.do_rnnt_pruning(encoded, predicted, ranges)
        loss = simple / 2 + library.rnnt_loss_pruned(
            logits, targets, ranges, 0, boundary, reduction="sum"
        )
        return torch.autograd.grad([loss, *pruned], leaves, [None, upstream, upstream])

    libraries = filter(None, (k2, import_peer("fast_rnnt")))
    return [Contender(PIPELINE + x.__name__, partial(step, x)) for x in libraries]


def bars(results: list[Result]) -> Iterator[Figure]:
    plain, *others = (x for x in results if not x.name.startswith(PIPELINE))
    for result in others:
        most = 1.6 if result.name.startswith(("TDT", "multi")) else 1.2
        label = f"{result.name} / plain ({plain.median * 1e3:.1f} ms)"
        yield label, result.median / plain.median, "<=", most
    ours, *peers = (x for x in results if x.name.startswith(PIPELINE))
    for peer in peers:
        yield f"{peer.name} / ours", peer.median / ours.median, ">=", 2


def variants(page: Page) -> Iterator[Figure]:
    batch = WARM_UP if page.smoke else WORKLOADS["libri8"], "cpu"
    results = list(page.measure([*losses(*batch), *pipelines(*batch)], 11).values())
    rows = [[x.name, milliseconds(x), f"{x.median / results[0].median:.2f}"] for x in results]
    page.table("variants", ["Loss", "ms", "Relative to the plain loss"], rows)
    yield from bars(results)


def on_cuda(_page: Page) -> Iterator[Figure]:
    batch = WORKLOADS["libri8"], "cuda"
    yield from bars(measure([*losses(*batch), *pipelines(*batch)], 21, Gpu()))
