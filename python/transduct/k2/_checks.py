"""The tensors of these functions, checked so that an error names them as the caller does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from transduct._arrays.torch_tensors import dtype_name
from transduct._runtime.arguments import integer

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_INTEGERS = (torch.int32, torch.int64)


def check_tensor(
    tensor: Any, name: str, form: str, shape: Sequence[int | None], integers: bool = False
) -> None:
    """`shape` has None for an axis of any extent, and `form` says it in letters."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    dtypes = _INTEGERS if integers else _FLOATS
    if tensor.dtype not in dtypes:
        names = ", ".join(map(dtype_name, dtypes))
        raise TypeError(f"{name} has dtype {dtype_name(tensor.dtype)}, but must be one of {names}")
    if tensor.ndim != len(shape) or any(
        wanted not in (None, given) for wanted, given in zip(shape, tensor.shape, strict=True)
    ):
        known = ", ".join("any" if extent is None else str(extent) for extent in shape)
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be {form} = [{known}]")


def labels_of(tensor: Tensor, name: str, axis: int) -> int:
    """S, from an axis of S+1."""
    if tensor.shape[axis] == 0:
        raise ValueError(f"axis {axis} of {name} is 0; it needs one more than the labels")
    return tensor.shape[axis] - 1


def _refuse_first(bad: Tensor, values: Tensor, name: str, reason: str) -> None:
    if bad.any():
        index = bad.nonzero()[0].tolist()
        raise ValueError(f"{name}{index} is {values[tuple(index)].tolist()}, {reason}")


@dataclass
class Boundary:
    """Each utterance's part of the padded lattice, as `[B]` int64 on the inputs' device."""

    first_label: Tensor
    first_frame: Tensor
    end_label: Tensor
    end_frame: Tensor
    is_shifted: bool  # Whether any begins past (0, 0).


def check_boundary(
    boundary: Tensor | None, batch: int, labels: int, frames: int, device: torch.device
) -> Boundary:
    """None means whole lattices."""
    if boundary is None:
        boundary = torch.tensor([0, 0, labels, frames]).expand(batch, 4)
    check_tensor(boundary, "boundary", "[B, 4]", (batch, 4), integers=True)
    rows = boundary.cpu()
    begins, ends = rows[:, :2], rows[:, 2:]
    bad = ((begins < 0) | (begins > ends) | (ends > torch.tensor([labels, frames]))).any(1)
    _refuse_first(
        bad, rows, "boundary", f"outside the lattice of {labels} labels and {frames} frames"
    )
    first_label, first_frame, end_label, end_frame = boundary.to(device, torch.int64).unbind(1)
    return Boundary(first_label, first_frame, end_label, end_frame, bool(begins.any()))


def between(first: Tensor, end: Tensor, count: int) -> Tensor:
    """`[B, count]`: whether each position is in `[first, end)`."""
    positions = torch.arange(count, device=first.device)
    return (positions >= first[:, None]) & (positions < end[:, None])


def check_symbols(
    symbols: Tensor, termination_symbol: int, classes: int, boundary: Boundary, hat: bool = False
) -> tuple[Tensor, int]:
    """The symbols on the inputs' device with blank in their padding, and blank counted from 0."""
    blank = integer(termination_symbol, "termination_symbol")
    if not -classes <= blank < classes:
        raise ValueError(f"termination_symbol is {blank}, outside the vocabulary of {classes}")
    blank %= classes
    inside = between(boundary.first_label, boundary.end_label, symbols.shape[1])
    symbols = symbols.to(inside.device, torch.int64).masked_fill(~inside, blank)
    bad = (symbols < 0) | (symbols >= classes)
    _refuse_first(bad, symbols, "symbols", f"outside the vocabulary of {classes}")
    if hat:
        reason = "the termination_symbol, which use_hat_loss can't score as a label"
        _refuse_first(inside & (symbols == blank), symbols, "symbols", reason)
    return symbols, blank


def check_ranges(ranges: Tensor, labels: int, used: Tensor | None = None) -> None:
    """They must lie in the lattice. The `[B, T]` frames that a loss uses must also be runs."""
    bad = ((ranges < 0) | (ranges > labels)).any(2)
    reason = f"outside the lattice's columns 0 to {labels}"
    if used is not None:
        bad = (bad | (ranges.diff(dim=2) != 1).any(2)) & used
        reason = f"which is not a run of consecutive columns of the lattice, from 0 to {labels}"
    _refuse_first(bad, ranges, "ranges", reason)
