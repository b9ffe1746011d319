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
from transduct._cli.bench.precision import JOINT_ERRORS, LOSS_ERRORS
from transduct._cli.bench.report import Row, rows_of, table
from transduct._cli.bench.shapes_file import read_shapes
from transduct._cli.bench.workloads import PARAKEET8, WARM_UP, WORKLOADS, Workload
from transduct._runtime.machine import describe_machine

_FLOAT32_BYTES = 4
_DEFAULT_HIDDEN = 512  # The joiner's width, H.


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
    add("--hidden", type=_positive, help="width of --joiner (default: 512, and 640 for flash)")
    add("--dtype", choices=LOSS_ERRORS, help="(default: float32, and float16 for flash)")
    add("--layout", choices=("packed", "padded"), default="packed")
    add("--device", default="cpu", help="any of PyTorch's, such as cuda or npu (default: cpu)")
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
    if arguments.joiner or arguments.device != "cpu":
        raise ValueError("--decode can't combine with --joiner or --device")
    if arguments.dtype not in (None, "float32", "bfloat16"):
        raise ValueError("--decode takes --dtype float32 or bfloat16")


def _settings(workload: Workload, arguments: argparse.Namespace) -> argparse.Namespace:
    """The arguments, with the workload's own defaults filled in."""
    own = {
        "joiner": arguments.joiner or workload.hidden is not None,
        "hidden": arguments.hidden or workload.hidden or _DEFAULT_HIDDEN,
        "dtype": arguments.dtype or workload.dtype,
    }
    return argparse.Namespace(**vars(arguments) | own)


def _workloads(arguments: argparse.Namespace) -> list[Workload]:
    """Return the chosen workloads. Raises MemoryError if one would not fit in the host's memory."""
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
        if workload is PARAKEET8:  # `RecordedInputs` skips the unfused step if it won't fit.
            continue
        # Rough counts of float32 buffers of `width` numbers for each padded cell. Those of the fp64
        # reference hold only one utterance.
        *cells, width = workload.padded_shape
        settings = _settings(workload, arguments)
        if settings.joiner:
            width += settings.hidden
            on_host = not arguments.no_peers and arguments.device == "cpu"
            batch_buffers = 3 if on_host else 0  # Unfused activations and logits.
            reference_buffers = 10
        else:
            batch_buffers = 5  # The logits in both layouts, a scratch copy, and gradients.
            reference_buffers = 12
        buffers = batch_buffers + reference_buffers / len(workload.shapes)
        needed = buffers * _FLOAT32_BYTES * math.prod(cells) * width
        if needed > memory:
            remedy = "pass --no-peers" if workload.hidden else "lower --batch or --symbols"
            raise MemoryError(
                f"{workload.name} needs about {needed / 1e9:.0f} GB, and this machine has "
                f"{memory / 1e9:.0f} GB; {remedy}"
            )
    return workloads


def _joint_inputs(workload: Workload, arguments: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    """Yield the name and the `JointInputs` of each kind of input that the workload is timed on.

    "real" inputs come from Parakeet. The others are random: "flat" ones are like an untrained
    model's, and "peaked" ones favour one path, as a trained model's do.
    """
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
    from transduct._cli.bench import devices, joint_contenders

    meter = devices.meter_of(arguments.device)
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
        from transduct._cli.bench import devices, torch_contenders

        contenders = torch_contenders.contenders(
            workload, arguments.dtype, padded, arguments.device, not arguments.no_peers
        )
        meter = devices.meter_of(arguments.device)
    else:
        contenders = numpy_contenders.contenders(workload, arguments.dtype, padded)
    yield {
        "layout": arguments.layout,
        "results": rows_of(measure(contenders, arguments.repeats, meter)),
    }


def _is_exact(report: Row) -> bool:
    """Whether the errors of the rows named "transduct..." are within `precision.py`'s bounds."""
    loss, gradient = (JOINT_ERRORS if "hidden" in report else LOSS_ERRORS)[report["dtype"]]
    return all(
        row["loss_error"] <= loss and row["gradient_error"] <= gradient
        for row in report["results"]
        if row["name"].startswith("transduct")
    )


def _title(report: Row) -> str:
    # Only a report of decoding has "frames", and only one of the joiner has "hidden".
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
    if arguments.device != "cpu" and not with_torch:
        raise ValueError(f"--device {arguments.device} needs PyTorch")
    if arguments.joiner and not with_torch:
        raise ValueError("--joiner needs PyTorch")
    for workload in workloads:
        if workload.hidden and not with_torch:
            raise ValueError(f"{workload.name} needs PyTorch")
    if PARAKEET8 in workloads and not with_torch:
        raise ValueError("parakeet8 needs PyTorch: pip install 'transduct[speech]'")
    machine["front"] = "transduct.rnnt_loss on NumPy arrays"  # The interface that is timed.
    if with_torch:
        import torch

        from transduct._cli.bench.devices import open_device

        machine.update(open_device(arguments.device))
        torch.set_num_threads(transduct.get_num_threads())
        machine["front"] = (
            f"forward plus backward through autograd, by {machine['route']}, "
            f"PyTorch {torch.__version__}"
        )
        if arguments.decode:
            machine["front"] = f"decoding after the encoder, PyTorch {torch.__version__}"
    if not arguments.json:
        hardware = machine.get("gpu") or "{cpu}, {instruction_set}, {threads} threads".format(
            **machine
        )
        print(f"{hardware}\n{machine['front']}\n")

    if not arguments.decode:
        # A small run, whose results are dropped, loads the code that the workloads will use.
        settings = _settings(WARM_UP, arguments)
        list(_measure(WARM_UP, settings, with_torch))
        if not arguments.joiner and any(x is PARAKEET8 or x.hidden for x in workloads):
            list(_measure_joiner(WARM_UP, settings))
    reports = []
    for workload in workloads:
        settings = _settings(workload, arguments)
        facts = {
            "name": workload.name,
            "utterances": len(workload.shapes),
            "cells": workload.cells,
            "symbols": workload.symbols,
            "dtype": settings.dtype,
        }
        for measured in _measure(workload, settings, with_torch):
            reports.append({**facts, **measured})
            if not arguments.json:
                print(table(_title(reports[-1]), measured["results"]), end="\n\n", flush=True)
    exact = arguments.decode or all(map(_is_exact, reports))  # Decoding has no reference.
    if arguments.json:
        print(json.dumps({"machine": machine, "workloads": reports}, indent=2))
    elif exact and not arguments.decode:
        print("Checked against fp64: the loss and gradient are within the stated precision.")
    if not exact:
        print("transduct: the results are NOT within the stated precision", file=sys.stderr)
    return 0 if exact else 1
