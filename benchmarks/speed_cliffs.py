"""Odd inputs, each timed beside a usual neighbour, in processor time on one thread.

python benchmarks/speed_cliffs.py [shortlist] [strides] [narrow] [k2] [decoder]
"""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from targets import Figure, print_chosen_figures

import transduct
from transduct import k2
from transduct._cli.bench.joint_contenders import JointInputs
from transduct._cli.bench.workloads import Workload
from transduct.torch import joint_rnnt_align, rnnt_loss, tdt_loss

DURATIONS = [0, 1, 2, 3, 4]
LEAST_SECONDS = 0.02
Step = Callable[[], Any]


def ratio(odd: Step, usual: Step, turns: int = 5) -> float:
    """Of their shortest times. They take turns, so that both meet the same machine.

    Short steps get more turns, since a cold cache can double the time of one.
    """
    seconds: list[list[float]] = [[], []]
    while len(seconds[0]) < turns or sum(seconds[0]) < LEAST_SECONDS:
        for step, times in zip((odd, usual), seconds, strict=True):
            start = time.thread_time()
            step()
            times.append(time.thread_time() - start)
    return min(seconds[0]) / min(seconds[1])


def with_gradients(loss: Callable[..., torch.Tensor], *floats: torch.Tensor) -> Step:
    leaves = [x.detach().requires_grad_() for x in floats]
    return lambda: torch.autograd.grad(loss(*leaves), leaves)


def shortlist() -> Iterator[Figure]:
    """The default against `tolerance=0`, at the worst of several batches for each joiner."""
    batches = [((400, 14),), ((120, 40),), ((40, 12),) * 4, ((10, 3),) * 32, ((400, 0),) * 2]
    joiners = [(64, 32), (256, 128), (512, 256)]
    kinds = [(False, "float32"), (True, "float32"), (True, "bfloat16")]
    for (symbols, hidden), (timed, dtype) in product(joiners, kinds):
        found = []
        for shapes, state in product(batches, ("untrained", "trained", "wrong text")):
            workload = Workload("", shapes, symbols, "relu")
            inputs = JointInputs(workload, hidden, state != "untrained", dtype, "cpu")
            floats, (targets, *lengths) = inputs.floats, inputs.integers
            targets = targets.flip(1) if state == "wrong text" else targets
            options: dict[str, Any] = {"blank": 0, "activation": "relu"}
            if timed:
                weight, bias = floats[2:]
                floats[2] = torch.cat([weight, weight.new_zeros(len(DURATIONS), hidden)])
                floats[3] = torch.cat([bias, bias.new_tensor([0, 3, 0, -2, -4])])
                options["durations"] = DURATIONS
            for call in (transduct.joint_rnnt_loss, joint_rnnt_align):
                step = partial(call, *floats, targets, *lengths, **options)
                found.append(
                    (ratio(step, partial(step, tolerance=0)), call.__name__, shapes[0], state)
                )
        worst, *where = max(found)
        name = f"{'TDT' if timed else 'RNN-T'}, V={symbols}, H={hidden}, {dtype}"
        yield f"{name}: {', '.join(map(str, where))}", worst, "<=", 1.15


def strides() -> Iterator[Figure]:
    for dtype in ("float32", "bfloat16"):
        inputs = JointInputs(Workload("", ((10, 3),) * 2, 4096), 1024, False, dtype, "cpu")
        encoded, predicted, weight, bias = inputs.floats
        loss = partial(transduct.joint_rnnt_loss, encoded, predicted, blank=0)
        steps = [
            partial(loss, x, bias, *inputs.integers) for x in (weight.T.contiguous().T, weight)
        ]
        yield f"transposed weight, {dtype}", ratio(*steps), "<=", 2


def narrow() -> Iterator[Figure]:
    """Each batch has as many cells as its neighbour, of 150 frames and 39 labels."""

    def step(loss: Callable[..., torch.Tensor], frames: int, labels: int) -> Step:
        batch = 48_000 // (frames * (labels + 1))
        lengths = torch.full((batch,), frames), torch.full((batch,), labels)
        integers = torch.randint(1, 20, (batch, labels)), *lengths
        logits = torch.randn(batch, frames, labels + 1, 30)
        return with_gradients(lambda x: loss(x, *integers, blank=0), logits)

    for name, loss in (("TDT", partial(tdt_loss, durations=DURATIONS)), ("RNN-T", rnnt_loss)):
        for frames, labels in ((6000, 0), (3000, 1), (1500, 3), (1, 5999), (3, 1999), (10, 3)):
            slower = ratio(step(loss, frames, labels), step(loss, 150, 39))
            yield f"{name}, T={frames}, U={labels}", slower, "<=", 2


def disagreeing_halves() -> Iterator[Figure]:
    """Its neighbour's halves are 100 nats apart, which already needs float64."""
    symbols = torch.randint(1, 500, (4, 40))

    def step(loss: Callable[..., Any], gap: float) -> Step:
        lm, am = torch.randn(4, 41, 500), torch.randn(4, 150, 500)
        am[..., 1] += gap
        lm[..., 2] += gap
        return with_gradients(lambda *halves: loss(*halves, symbols, 0), lm, am)

    for loss in (k2.rnnt_loss_simple, k2.rnnt_loss_smoothed):
        yield f"{loss.__name__}, 800 nats apart", ratio(step(loss, 800), step(loss, 100)), "<=", 2


def decoder() -> Iterator[Figure]:
    """Each token has a direction in the frames, and the predictor takes away the last token's."""
    random, tokens, hidden, count = np.random.default_rng(0), 400, 96, 5000
    codes = random.normal(size=(tokens, hidden))
    codes[0], codes[1:, 0] = np.eye(hidden)[0], 0
    codes /= np.linalg.norm(codes, axis=1, keepdims=True)
    predictor = transduct.StatelessPredictor(
        np.eye(tokens), projection=-24 * codes.T * (np.arange(tokens) > 0)
    )
    make = partial(transduct.Decoder, predictor, codes, blank=0, activation="identity")
    said = 1 + np.cumsum(random.integers(1, tokens - 1, count)) % (tokens - 1)
    frames = random.normal(size=(3 * count, hidden)) / 2 + 16 * codes[0]
    frames[::3] += 24 * codes[said]
    frames = frames.astype(np.float32)

    warnings.filterwarnings("ignore", "much of the transcript")
    align = partial(make().align, frames)
    slower = ratio(partial(align, [7] * count), partial(align, said), turns=3)
    yield "align one token 5,000 times / the right text", slower, "<=", 2
    wide, usual = (partial(make(beam=beam).decode, frames[None, :60]) for beam in (400, 40))
    yield "a beam of 400 / ten of 40", ratio(wide, usual, turns=3) / 10, "<=", 2


def main() -> int:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    transduct.set_num_threads(1)
    groups = {
        "shortlist": shortlist(),
        "strides": strides(),
        "narrow": narrow(),
        "k2": disagreeing_halves(),
        "decoder": decoder(),
    }
    return print_chosen_figures(groups, __doc__)


if __name__ == "__main__":
    sys.exit(main())
