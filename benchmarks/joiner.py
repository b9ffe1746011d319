"""The joiner and the loss together. It writes docs/benchmarks/joiner.md."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from parakeet_step import real_joiner, shortlist, training_step
from runner import Page, error, megabytes, milliseconds, run
from targets import Figure
from torch import Tensor
from torch.nn.functional import linear

from transduct._cli.bench.joint_contenders import JointInputs, checker, relative_error
from transduct._cli.bench.measure import Contender
from transduct._cli.bench.workloads import BLANK, WARM_UP, WORKLOADS, Workload
from transduct.torch import joint_rnnt_loss, rnnt_loss, tiled_rnnt_loss

LIBRI8 = WORKLOADS["libri8"]
HIDDEN = 512
FITTED_COST = 0.1  # So low that the gradient is a small difference of large terms.
FIXED_MB, BYTES_PER_CELL = 32, 48  # The memory target, beyond the gradients.


def inputs_of(workload: Workload, peaked: bool, dtype: str = "float32") -> JointInputs:
    return JointInputs(workload, HIDDEN, peaked, dtype, "cpu")


def tiled(name: str, inputs: JointInputs) -> Contender:
    """`tiled_rnnt_loss`, which is given the same joiner as a function."""

    def costs(encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        def joiner(encoder_rows: Tensor, predictor_rows: Tensor) -> Tensor:
            return linear(torch.tanh(encoder_rows + predictor_rows), weight, bias)

        integers = inputs.integers
        return tiled_rnnt_loss(joiner, encoded, predicted, *integers, blank=BLANK, reduction="none")

    return inputs.autograd(name, costs)


def contenders(workload: Workload) -> tuple[list[Contender], list[Contender]]:
    """The steps, and the matrix products over all cells that their bars refer to."""
    steps = []
    for kind, peaked in (("trained", True), ("untrained", False)):
        inputs = inputs_of(workload, peaked)
        exact = [
            inputs.fused(f"transduct, fused, {kind}"),
            tiled(f"transduct, tiled, {kind}", inputs),
        ]
        exact += [] if peaked else inputs.peers()  # The peers do the same work on any values.
        errors = checker(inputs)
        steps += [replace(x, errors=None if x.name.startswith("pruned") else errors) for x in exact]
        halves = inputs_of(workload, peaked, "bfloat16")
        steps.insert(-len(exact) + 1, halves.fused(f"transduct, fused, {kind}, bfloat16"))
    inputs.timed_product_cells = 2**16
    return steps, inputs.products()


def peers(page: Page) -> Iterator[Figure]:
    for step in contenders(WARM_UP)[0]:
        step.step()
    steps, products = contenders(WARM_UP if page.smoke else LIBRI8)
    results = page.measure([*steps, *products], 3, patience=1.5)
    unit = min(results.pop(x.name).median for x in products)
    page.plot("plot", "Joiner and loss, forward plus backward, on libri8", list(results.values()))
    rows = [
        [x.name, milliseconds(x), megabytes(x), error(x.gradient_error)] for x in results.values()
    ]
    page.table("peers", ["Step", "ms", "Peak MB", "Gradient error"], rows)
    stored, flags = results["joiner + transduct"], Path("/proc/cpuinfo").read_text()
    for kind, most, speed_up in (("trained", 0.55, 2), ("untrained", 3.3, 1)):
        fused, any_joiner = (results[f"transduct, {x}, {kind}"] for x in ("fused", "tiled"))
        yield f"{kind} / a product over all cells", fused.median / unit, "<=", most
        yield f"{kind}, peak MB with the gradients", fused.peak_bytes / 1e6, "<=", 64
        if "avx512_bf16" in flags and "amx_bf16" not in flags:
            halves = results[f"{fused.name}, bfloat16"]
            yield f"{kind}, float32 / bfloat16", fused.median / halves.median, ">=", 1.6
        yield f"{kind}, stored logits / tiled", stored.median / any_joiner.median, ">=", speed_up
        share = any_joiner.peak_bytes / max(stored.peak_bytes, 1)
        yield f"{kind}, memory of tiled / stored logits", share, "<=", 0.1
        yield f"{kind}, gradient error of tiled", any_joiner.gradient_error, "<=", 1e-4
    trained, pruned = results["transduct, fused, trained"], results["pruned, transduct.k2"]
    yield "trained / the pruned step", trained.median / pruned.median, "<=", 1


def growth(page: Page) -> Iterator[Figure]:
    """What is left after the gradients may grow with the padded cells alone."""
    base = WARM_UP if page.smoke else LIBRI8
    workloads = {
        "ten times the batch": replace(base, shapes=base.shapes * 10),
        "V=32,000": replace(base, symbols=200 if page.smoke else 32000),
    }
    for name, workload in workloads.items():
        inputs = inputs_of(workload, True)
        (result,) = page.measure([inputs.fused()], 0, patience=0).values()
        extra = result.peak_bytes - sum(x.nbytes for x in inputs.floats)
        batch, frames, columns, _ = workload.padded_shape
        most = FIXED_MB + BYTES_PER_CELL * batch * frames * columns / 1e6
        yield f"{name}, MB beyond the gradients", extra / 1e6, "<=", round(most)


def precision(page: Page) -> Iterator[Figure]:
    """All four gradients of the whole batch, against float64."""
    for kind, peaked in (("trained", True), ("untrained", False)):
        inputs = inputs_of(WARM_UP if page.smoke else LIBRI8, peaked)
        _, wanted = inputs.in_float64(range(len(inputs.workload.shapes)))
        worst = max(map(relative_error, inputs.fused().step()[1], wanted))
        yield f"{kind}, error of the worst gradient", worst, "<=", 2e-5
    if not page.smoke:
        yield from fitted()


def fitted() -> Iterator[Figure]:
    inputs = inputs_of(Workload("fitted", ((60, 15), (40, 12)), 500), False)
    leaves = [x.requires_grad_() for x in inputs.floats]
    optimizer = torch.optim.Adam(leaves, 3e-3)
    while True:
        loss = joint_rnnt_loss(*leaves, *inputs.integers, blank=0, reduction="sum")
        if not loss >= FITTED_COST:
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    _, wanted = inputs.in_float64([0, 1])
    for name, step in (("fused", inputs.fused()), ("unfused", inputs.unfused("", rnnt_loss))):
        worst = max(map(relative_error, step.step()[1], wanted))
        yield f"error at a cost of {loss:.2f}, {name}", worst, "<=", 5e-5


if __name__ == "__main__":
    timed = {"peers": peers, "parakeet8": real_joiner, "step": training_step}
    checks = {"growth": growth, "precision": precision, "shortlist": shortlist}
    raise SystemExit(run("joiner", ["torch", "torchaudio", "transformers"], timed, checks))
