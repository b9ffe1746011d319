"""The fused joiner on the CPU beside each of its speed, memory and precision targets."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from targets import Figure, print_figures

import transduct.k2
from transduct._cli.bench.joint_contenders import JointInputs, relative_error
from transduct._cli.bench.measure import Host, measure
from transduct._cli.bench.workloads import WARM_UP, WORKLOADS, Workload
from transduct._runtime.machine import describe_machine
from transduct.torch import joint_rnnt_loss, rnnt_loss

LIBRI8 = WORKLOADS["libri8"]
HIDDEN = 512
FITTED_COST = 0.1  # So low that the gradient is a small difference of large terms.
FIXED_MB, BYTES_PER_CELL = 32, 48  # The memory target, beyond the gradients.


def inputs_of(workload: Workload, peaked: bool, dtype: str = "float32") -> JointInputs:
    return JointInputs(workload, HIDDEN, peaked, dtype, "cpu")


def against_a_product(peaked: bool) -> Iterator[Figure]:
    inputs, name = inputs_of(LIBRI8, peaked), "peaked" if peaked else "flat"
    steps = [inputs.fused(), inputs_of(LIBRI8, peaked, "bfloat16").fused()]
    steps += [inputs.pruned("pruned", transduct.k2), *inputs.products()]
    fused, halves, pruned, *products = measure(steps, 7, Host(), 20)
    unit = min(product.median for product in products)
    shares = "{exact:.1%} exact, {kept:.1%} kept".format(**inputs.shares())
    what = f"{name}, {shares} / product ({unit * 1e3:.0f} ms)"
    yield what, fused.median / unit, "<=", 0.55 if peaked else 3.3
    if peaked:
        yield "peaked / the pruned step of transduct.k2", fused.median / pruned.median, "<=", 1
    yield f"{name} peak MB, gradients included", fused.peak_bytes / 1e6, "<=", 64
    flags = Path("/proc/cpuinfo").read_text()
    if "avx512_bf16" in flags and "amx_bf16" not in flags:
        yield f"{name} float32 / bfloat16", fused.median / halves.median, ">=", 1.6
    else:
        ratio = fused.median / halves.median
        print(f"{name} float32 / bfloat16, with no dot products: {ratio:.2f}")
    _, wanted = inputs.in_float64(range(len(LIBRI8.shapes)))
    worst = max(map(relative_error, inputs.fused().step()[1], wanted))
    yield f"{name} error of the worst gradient", worst, "<=", 2e-5


def memory(name: str, workload: Workload) -> Iterator[Figure]:
    """What is left after the gradients may grow with the padded cells alone."""
    inputs = inputs_of(workload, True)
    (result,) = measure([inputs.fused()], 0, Host(), 0)
    extra = result.peak_bytes - sum(x.nbytes for x in inputs.floats)
    batch, frames, columns, _ = workload.padded_shape
    target = FIXED_MB + BYTES_PER_CELL * batch * frames * columns / 1e6
    yield f"{name} ({result.median:.0f} s), MB beyond gradients", extra / 1e6, "<=", round(target)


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


def main() -> int:
    print("{cpu}, {instruction_set}, {threads} threads".format(**describe_machine()))
    inputs_of(WARM_UP, False).fused().step()
    groups = (
        against_a_product(True),
        against_a_product(False),
        memory("ten times the batch", replace(LIBRI8, shapes=LIBRI8.shapes * 10)),
        memory("V=32,000", replace(LIBRI8, symbols=32000)),
        fitted(),
    )
    return print_figures(groups)


if __name__ == "__main__":
    raise SystemExit(main())
