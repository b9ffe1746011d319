"""Checks the arguments of the k2 functions, with errors that use k2's names for them.

Some checks read values, such as whether each symbol is in the vocabulary. Python can't do that
under `torch.compile` or `vmap`, so there `checked` runs the check inside a custom operator.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from transduct._arrays.torch_tensors import dtype_name
from transduct._loss.options import scheduled
from transduct._runtime.arguments import integer, real
from transduct.k2._operators import can_read, define
from transduct.k2._precision import double
from transduct.torch._keywords import traceable
from transduct.torch._tensors import check_tensors

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_INTEGERS = (torch.int32, torch.int64)


def check_tensor(
    tensor: Any, name: str, form: str, shape: Sequence[int | None], integers: bool = False
) -> None:
    """Check a tensor's dtype and shape.

    `shape` has None for an axis of any extent. `form` is the shape for the error, such as "[B, S]".
    """
    check_tensors({name: tensor}, {})
    dtypes = _INTEGERS if integers else _FLOATS
    if tensor.dtype not in dtypes:
        names = ", ".join(map(dtype_name, dtypes))
        raise TypeError(f"{name} has dtype {dtype_name(tensor.dtype)}, but must be one of {names}")
    if tensor.ndim != len(shape) or any(
        wanted is not None and wanted != given
        for wanted, given in zip(shape, tensor.shape, strict=True)
    ):
        known = ", ".join("any" if extent is None else str(extent) for extent in shape)
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be {form} = [{known}]")


def labels_of(tensor: Tensor, name: str, axis: int) -> int:
    """S, from an axis of S+1."""
    if tensor.shape[axis] == 0:
        raise ValueError(f"axis {axis} of {name} is 0; it needs one more than the labels")
    return tensor.shape[axis] - 1


def check_arcs(px: Tensor, py: Tensor, px_name: str, py_name: str) -> bool:
    """Check the shapes of `px` (label arcs) and `py` (blank arcs).

    Returns whether the lattice is regular, which is when `px` has one more frame than `py`.
    """
    check_tensor(py, py_name, "[B, S+1, T]", (None,) * 3)
    batch, _, frames = py.shape
    times = frames + 1
    if isinstance(px, Tensor) and px.ndim > 0 and px.shape[-1] == frames:
        times = frames
    check_tensor(px, px_name, "[B, S, T+1]", (batch, labels_of(py, py_name, 1), times))
    if px.device != py.device:
        raise ValueError(f"{px_name} is on {px.device}, but {py_name} is on {py.device}")
    return bool(times != frames)


def _refuse_first(bad: Tensor, values: Tensor, name: str, reason: str, sizes: list[int]) -> None:
    if bad.any():
        index = bad.nonzero()[0].tolist()
        entry = values[tuple(index)].tolist()
        raise ValueError(f"{name}{index or ''} is {entry}, {reason.format(*sizes)}")


def _copy_or_refuse(bad: Tensor, values: Tensor, *message: Any) -> Tensor:
    _refuse_first(bad, values, *message)
    return values.clone(memory_format=torch.contiguous_format)


_checked_copy = define(
    "k2_checked",
    "(Tensor bad, Tensor values, str name, str reason, SymInt[] sizes) -> Tensor",
    _copy_or_refuse,
    lambda _bad, values, *_: values.new_empty(values.shape),
)


def checked(bad: Tensor, values: Tensor, name: str, reason: str, *sizes: int) -> Tensor:
    """Return `values`, or raise for the first entry that is `bad`. `sizes` fill `reason`'s braces.

    The caller must use the result in place of `values`. Otherwise a compiled graph could drop the
    check, or run it after the values have been used.
    """
    if can_read(bad, values):
        _refuse_first(bad, values, name, reason, list(sizes))
        return values
    copy: Tensor = _checked_copy(bad, values, name, reason, list(sizes))
    return copy


def check_scalar(value: Any, name: str) -> float | Tensor:
    """A scalar option as a float, or as a float64 tensor in a graph, so that it may change."""
    value = scheduled(traceable(value), name)
    if isinstance(value, Tensor):
        return real(value, name) if can_read(value) else double(value)
    if torch.compiler.is_compiling():
        # Multiplying keeps the value symbolic, so a new one does not compile the graph again.
        product: Tensor = torch.ones((), dtype=torch.float64, device="cpu") * value
        return product
    return real(value, name)


@dataclass
class Boundary:
    """Each utterance's part of the padded lattice, as `[B]` int64 on the inputs' device."""

    first_label: Tensor
    first_frame: Tensor
    end_label: Tensor
    end_frame: Tensor
    is_shifted: bool  # Whether any may begin past (0, 0).

    def to(self, device: torch.device) -> "Boundary":
        """The same boundary on a device."""
        if self.end_frame.device == device:
            return self
        corners = self.first_label, self.first_frame, self.end_label, self.end_frame
        first_label, first_frame, end_label, end_frame = (x.to(device) for x in corners)
        return Boundary(first_label, first_frame, end_label, end_frame, self.is_shifted)


def check_boundary(
    boundary: Tensor | None, batch: int, labels: int, frames: int, device: torch.device
) -> Boundary:
    """Check k2's `[B, 4]` boundary, and split its columns. None means the whole padded lattices."""
    if boundary is None:
        zeros = torch.zeros(batch, dtype=torch.int64, device=device)
        return Boundary(zeros, zeros, zeros + labels, zeros + frames, is_shifted=False)
    check_tensor(boundary, "boundary", "[B, 4]", (batch, 4), integers=True)
    is_readable = can_read(boundary)
    rows = boundary.cpu() if is_readable else boundary
    begins, ends = rows[:, :2], rows[:, 2:]
    bad = ((begins < 0) | (begins > ends)).any(1) | (ends[:, 0] > labels) | (ends[:, 1] > frames)
    reason = "outside the lattice of {} labels and {} frames"
    rows = checked(bad, rows, "boundary", reason, labels, frames)
    rows = rows.to(device, torch.int64)  # `unbind` fails on PyTorch's lazy tensors.
    first_label, first_frame, end_label, end_frame = (rows[:, k] for k in range(4))
    is_shifted = not is_readable or bool(begins.any())
    return Boundary(first_label, first_frame, end_label, end_frame, is_shifted)


def between(first: Tensor, end: Tensor, count: int) -> Tensor:
    """`[B, count]`: whether each position is in `[first, end)`."""
    positions = torch.arange(count, device=first.device)
    return (positions >= first[:, None]) & (positions < end[:, None])


def check_symbols(
    symbols: Tensor, termination_symbol: int, classes: int, boundary: Boundary, hat: bool = False
) -> tuple[Tensor, int]:
    """Check the symbols. Returns them with blank in their padding, and blank's index from 0."""
    blank = integer(termination_symbol, "termination_symbol")
    if not -classes <= blank < classes:
        raise ValueError(f"termination_symbol is {blank}, outside the vocabulary of {classes}")
    blank %= classes
    inside = between(boundary.first_label, boundary.end_label, symbols.shape[1])
    symbols = symbols.to(inside.device, torch.int64).masked_fill(~inside, blank)
    bad = (symbols < 0) | (symbols >= classes)
    symbols = checked(bad, symbols, "symbols", "outside the vocabulary of {}", classes)
    if hat:
        reason = "the termination_symbol, which use_hat_loss can't score as a label"
        symbols = checked(inside & (symbols == blank), symbols, "symbols", reason)
    return symbols, blank


def check_ranges(ranges: Tensor, labels: int, used: Tensor | None = None) -> Tensor:
    """Check that the ranges lie in the lattice.

    In the frames that `used`, `[B, T]`, marks, they must also be consecutive columns.
    """
    bad = ((ranges < 0) | (ranges > labels)).any(2)
    reason = "outside the lattice's columns 0 to {}"
    if used is not None:
        run = ranges.amin(2, keepdim=True) + torch.arange(ranges.shape[2], device=ranges.device)
        bad = (bad | (ranges != run).any(2)) & used
        reason = "which is not a run of consecutive columns of the lattice, from 0 to {}"
    return checked(bad, ranges, "ranges", reason, labels)
