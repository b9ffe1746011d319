"""Calls the user's joiner for `tiled_rnnt_loss`, and checks what it returns.

The loss recomputes logits instead of storing them, so its gradient is right only if every call on a
cell gives the same logits. Hence all calls run under one autocast state, and are compared.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from transduct._arrays.route import is_autocasting
from transduct.torch._tensors import check_tensors

Joiner = Callable[[Tensor, Tensor], Tensor]

# The mean of |difference| / (1 + |logit|) that still counts as float32 rounding. It is larger on
# accelerators, whose matrix products may keep only 10 bits.
_ROUNDING_ON_THE_CPU, _ROUNDING_ELSEWHERE = 2.0**-15, 2.0**-10
# Allowed on top of that in the sum of the differences, since a few 16-bit values may round the
# other way.
_STRAY_ROUNDING = 0.02


def refuse_other_logits(when: str) -> NoReturn:
    """Raise for a joiner that is not a function of one cell's two rows."""
    raise RuntimeError(
        f"the joiner gave other logits {when}. tiled_rnnt_loss calls it several times on a cell, "
        "so its logits may depend only on that cell's two rows, and it must not change before "
        "backward. That rules out dropout, batch norm and spectral norm in training mode. Apply "
        "them to encoder_out and predictor_out instead, or give all the logits to rnnt_loss"
    )


class JoinerCalls:
    """Calls a joiner under the autocast state that was in force at construction."""

    def __init__(self, joiner: Joiner, device: torch.device) -> None:
        self._joiner, self._device = joiner, device
        self._autocast_dtype = self._current_autocast()
        self._symbols: int | None = None  # V, once the first call has shown it.
        self._rounding = _ROUNDING_ON_THE_CPU if device.type == "cpu" else _ROUNDING_ELSEWHERE

    def _current_autocast(self) -> torch.dtype | None:
        return torch.get_autocast_dtype(self._device.type) if is_autocasting(self._device) else None

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Restore that state, without the cache of cast weights, which backward would not share."""
        dtype = self._autocast_dtype
        if dtype is None and self._current_autocast() is None:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, dtype, dtype is not None, cache_enabled=False)

    def __call__(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        """The `[N, V]` logits."""
        with self._autocast():
            logits = self._joiner(encoded, predicted)
        check_tensors({"encoder_out": encoded, "the joiner's output": logits}, {})
        if not logits.is_floating_point():
            raise TypeError(f"the joiner's output is {logits.dtype}, but must be floating-point")
        if logits.dim() != 2 or len(logits) != len(encoded) or logits.shape[1] == 0:
            raise ValueError(
                f"the joiner's output has shape {list(logits.shape)} for {len(encoded)} rows, but "
                f"must be [{len(encoded)}, V]"
            )
        if logits.device != self._device:
            raise ValueError(
                f"the joiner's output is on {logits.device}, but encoder_out is on {self._device}"
            )
        if self._symbols is None:
            self._symbols = logits.shape[1]
            for dtype in (logits.dtype, self._autocast_dtype or logits.dtype):
                self._rounding = max(self._rounding, torch.finfo(dtype).eps)
        if logits.shape[1] != self._symbols:
            raise ValueError(
                f"the joiner's output had {self._symbols} columns, and now has {logits.shape[1]}"
            )
        return logits

    def compare(self, first: Tensor, second: Tensor, when: str) -> None:
        """Raise unless two host tensors, from calls of one shape, differ only by rounding.

        They hold logits in forward's trials, and reduced rows in backward. NaN, and infinities in
        `first`, are left to the loss. A new infinity is a difference of 1. `when` ends the first
        sentence of the error.
        """
        differences = ((first - second).abs() / (1 + first.abs())).nan_to_num(0, 1)
        if differences.sum().item() > self._rounding * first.numel() + _STRAY_ROUNDING:
            refuse_other_logits(when)
