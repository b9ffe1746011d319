"""`transduct bench`: its arguments, and the loop over its workloads."""

import argparse
import importlib.util
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transduct
from transduct._cli.bench import numpy_contenders
from transduct._cli.bench.measure import Host, measure
from transduct._cli.bench.report import Row, rows_of, table
from transduct._cli.bench.shapes_file import read_shapes
from transduct._cli.bench.workloads import PARAKEET8, WARM_UP, WORKLOADS, Workload
from transduct._runtime.machine import describe_machine

# The largest error of the gradient against fp64. In 16 bits, rounding the result causes it.
_TOLERANCES = {"float32": 5e-6, "float64": 5e-6, "float16": 5e-4, "bfloat16": 4e-3}
_LOSS_TOLERANCE = 1e-6
_FLOAT32_BYTES = 4
# The relative errors of the fused joiner's loss and gradients. In 16 bits the inputs of the
# matrix products are rounded too, so they are larger.
_JOINT_TOLERANCES = {
    "float32": (1e-6, 2e-5),
    "float64": (1e-6, 2e-5),
    "float16": (1e-3, 1e-2),
    "bfloat16": (1e-2, 1e-1),
}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    add = parser.add_argument
    add("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)} (default: libri8 wide chars)")
    add("--shapes", type=Path, metavar="CSV", help="a file with the columns frames and labels")
    add("--batch", type=_positive, default=8, help="rows of --shapes to take (default: 8)")
    add("--symbols", type=_positive, default=500, help="vocabulary of --shapes (default: 500)")
    add("--joiner", action="store_true", help="time joiner plus loss, fused and not (on libri8)")
    add("--decode", action="store_true", help="time greedy and beam decoding (on parakeet8)")
    add("--hidden", type=_positive, default=512, help="width of --joiner (default: 512)")
    add("--dtype", choices=_TOLERANCES, default="float32")
    add("--layout", choices=("packed", "padded"), default="packed")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--threads", type=_positive)
    add("--repeats", type=_positive, default=9)
    add("--no-peers", action="store_true", help="leave out other libraries")
    add(
        "--no-torch",
        action="store_true",
        help="measure the NumPy interface even if PyTorch is there",
    )
    add("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def _check_decoding(arguments: argparse.Namespace) -> None:
    if arguments.shapes or set(arguments.workloads) - {PARAKEET8.name}:
        raise ValueError("--decode needs a trained model, so its only workload is parakeet8")
    if arguments.joiner or arguments.device == "cuda":
        raise ValueError("--decode can't combine with --joiner or --device cuda")
    if arguments.dtype not in ("float32", "bfloat16"):
        raise ValueError("--decode takes --dtype float32 or bfloat16")


def _workloads(arguments: argparse.Namespace) -> list[Workload]:
    if arguments.decode:
        _check_decoding(arguments)
        return [PARAKEET8]
    defaults = ["libri8"] if arguments.joiner else ["libri8", "wide", "chars"]
    names = arguments.workloads or ([] if arguments.shapes else defaults)
    for name in names:
        if name not in WORKLOADS:
            raise ValueError(f"workload {name!r} is not one of {', '.join(WORKLOADS)}")
    workloads = [WORKLOADS[name] for name in names]
    if arguments.shapes:
        if arguments.symbols < 2:
            raise ValueError("--symbols must be at least 2: blank and a label")
        shapes = tuple(read_shapes(arguments.shapes)[: arguments.batch])
        workloads.append(Workload("shapes", shapes, arguments.symbols))
    memory = Host().capacity()
    for workload in workloads:
        if workload is PARAKEET8:  # It leaves out what does not fit.
            continue
        # Rough counts of float32 buffers. The fp64 reference holds one utterance at a time.
        *cells, width = workload.padded_shape
        if arguments.joiner:
            width += arguments.hidden
            batch_buffers = 0 if arguments.no_peers else 3  # Unfused activations and logits.
            reference_buffers = 10
        else:
            batch_buffers = 5  # The logits in both layouts, a scratch copy, and gradients.
            reference_buffers = 12
        buffers = batch_buffers + reference_buffers / len(workload.shapes)
        needed = buffers * _FLOAT32_BYTES * math.prod(cells) * width
        if needed > memory:
            raise MemoryError(
                f"{workload.name} needs about {needed / 1e9:.0f} GB, and this machine has "
                f"{memory / 1e9:.0f} GB; lower --batch or --symbols"
            )
    return workloads


def _joint_inputs(workload: Workload, arguments: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    """Each kind of values that the workload has, and its `JointInputs`."""
    from transduct._cli.bench import joint_contenders, parakeet, recorded_contenders

    where = arguments.dtype, arguments.device
    if workload is PARAKEET8:
        batch = parakeet.parakeet8()
        yield "real", recorded_contenders.RecordedInputs(workload.name, batch, *where)
        return
    for kind in ("flat", "peaked"):
        peaked = kind == "peaked"
        yield kind, joint_contenders.JointInputs(workload, arguments.hidden, peaked, *where)


def _measure_joiner(workload: Workload, arguments: argparse.Namespace) -> Iterator[Row]:
    from transduct._cli.bench import joint_contenders, torch_contenders

    meter = torch_contenders.Gpu() if arguments.device == "cuda" else Host()
    for kind, inputs in _joint_inputs(workload, arguments):
        steps = joint_contenders.contenders(inputs, not arguments.no_peers)
        rows = rows_of(measure(steps, arguments.repeats, meter), "products")
        yield {
            "hidden": inputs.floats[0].shape[-1],
            "inputs": kind,
            **inputs.shares(),
            "results": rows,
        }


def _measure(workload: Workload, arguments: argparse.Namespace, with_torch: bool) -> Iterator[Row]:
    """One dictionary for each table: its `results`, and the settings that go in its title."""
    if arguments.decode:
        from transduct._cli.bench import decoding

        yield from decoding.reports(arguments.dtype, arguments.repeats, not arguments.no_peers)
        return
    if arguments.joiner or workload is PARAKEET8:
        yield from _measure_joiner(workload, arguments)
        return
    padded = arguments.layout == "padded"
    meter = Host()
    if with_torch:
        from transduct._cli.bench import torch_contenders

        contenders = torch_contenders.contenders(
            workload, arguments.dtype, padded, arguments.device, not arguments.no_peers
        )
        if arguments.device == "cuda":
            meter = torch_contenders.Gpu()
    else:
        contenders = numpy_contenders.contenders(workload, arguments.dtype, padded)
    yield {
        "layout": arguments.layout,
        "results": rows_of(measure(contenders, arguments.repeats, meter)),
    }


def _is_exact(report: Row) -> bool:
    dtype = report["dtype"]
    loss, gradient = (
        _JOINT_TOLERANCES[dtype] if "hidden" in report else (_LOSS_TOLERANCE, _TOLERANCES[dtype])
    )
    return all(
        row["loss_error"] <= loss and row["gradient_error"] <= gradient
        for row in report["results"]
        if row["name"].startswith("transduct")
    )


def _title(report: Row) -> str:
    if "frames" in report:
        title = "{name}: decoding {utterances} of its utterances, {frames:,} frames, {dtype}"
        if "as_transformers" in report:
            title += "; greedy tokens and frames are transformers' in {as_transformers}"
        return title.format(**report)
    last = (
        "H={hidden}, {inputs} inputs, {exact:.1%} made exact, {kept:.1%} of cells kept"
        if "hidden" in report
        else "{layout}"
    )
    title = "{name}: {utterances} utterances, {cells:,} cells, V={symbols}, {dtype}, " + last
    return title.format(**report)


def run(arguments: argparse.Namespace) -> int:
    """Print the figures. The status is 1 if our results are not within the stated precision."""
    workloads = _workloads(arguments)
    if arguments.threads:
        transduct.set_num_threads(arguments.threads)
    machine = describe_machine()
    with_torch = not arguments.no_torch and importlib.util.find_spec("torch") is not None
    if arguments.device == "cuda" and not with_torch:
        raise ValueError("--device cuda needs PyTorch")
    if arguments.joiner and not with_torch:
        raise ValueError("--joiner needs PyTorch")
    if PARAKEET8 in workloads and not with_torch:
        raise ValueError("parakeet8 needs PyTorch: pip install 'transduct[speech]'")
    machine["front"] = "transduct.rnnt_loss on NumPy arrays"
    if with_torch:
        import torch

        torch.set_num_threads(transduct.get_num_threads())
        machine["front"] = f"forward plus backward through autograd, PyTorch {torch.__version__}"
        if arguments.decode:
            machine["front"] = f"decoding after the encoder, PyTorch {torch.__version__}"
        if arguments.device == "cuda":
            if not torch.cuda.is_available():
                raise RuntimeError("--device cuda: PyTorch finds no GPU")
            machine["gpu"] = torch.cuda.get_device_name()
    if not arguments.json:
        hardware = machine.get("gpu") or "{cpu}, {instruction_set}, {threads} threads".format(
            **machine
        )
        print(f"{hardware}\n{machine['front']}\n")

    if not arguments.decode:
        list(_measure(WARM_UP, arguments, with_torch))
        if PARAKEET8 in workloads and not arguments.joiner:
            list(_measure_joiner(WARM_UP, arguments))
    reports = []
    for workload in workloads:
        facts = {
            "name": workload.name,
            "utterances": len(workload.shapes),
            "cells": workload.cells,
            "symbols": workload.symbols,
            "dtype": arguments.dtype,
        }
        for measured in _measure(workload, arguments, with_torch):
            reports.append({**facts, **measured})
            if not arguments.json:
                print(table(_title(reports[-1]), measured["results"]), end="\n\n", flush=True)
    exact = arguments.decode or all(map(_is_exact, reports))
    if arguments.json:
        print(json.dumps({"machine": machine, "workloads": reports}, indent=2))
    elif exact and not arguments.decode:
        print("Checked against fp64: the loss and gradient are within the stated precision.")
    if not exact:
        print("transduct: the results are NOT within the stated precision", file=sys.stderr)
    return 0 if exact else 1
