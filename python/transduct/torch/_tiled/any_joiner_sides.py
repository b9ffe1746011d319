"""Takes each tile's rows from `encoder_out` or `predictor_out`, the joiner's two *sides*.

With a plain `index_select`, backward would allocate a gradient of the whole input for every tile.
Here each tile adds its rows' gradient into one shared buffer, which autograd receives once.
"""

import math
from typing import Any

import torch
from torch import Tensor

from transduct._loss.tiled.rows import real_dtype_of


def placeholder(device: torch.device) -> Tensor:
    """A scalar whose value means nothing. It makes one node of the graph wait for another."""
    return torch.zeros((), dtype=torch.float32, device=device)


class GradientSum:
    """The gradient of a `[B, L, H]` input, to which each tile adds its rows in float32 or wider."""

    def __init__(self, tensor: Tensor) -> None:
        self.nan_rows: Tensor | None = None  # For each utterance, how many of its rows get NaN.
        self._shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device
        self._rows: Tensor | None = None

    def restart(self) -> None:
        """Clear the sum at the start of a backward pass."""
        self._rows = None

    def _so_far(self) -> Tensor:
        if self._rows is None:
            (batch, length, width), dtype = self._shape, real_dtype_of(self._dtype)
            self._rows = torch.zeros(batch * length, width, dtype=dtype, device=self._device)
        return self._rows

    def add(self, index: Tensor, gradient: Tensor) -> None:
        """Add `gradient` to the rows `index` of the B * L rows."""
        self._so_far().index_add_(0, index, gradient.to(real_dtype_of(self._dtype)))

    def take(self) -> Tensor:
        """The whole gradient, after the last tile."""
        gradient, self._rows = self._so_far().reshape(self._shape), None
        if self.nan_rows is not None:
            is_nan = torch.arange(self._shape[1], device="cpu") < self.nan_rows[:, None]
            gradient = gradient.masked_fill(is_nan[:, :, None].to(self._device), math.nan)
        return gradient.to(self._dtype)


class Side:
    """A `[B, L, H]` input as B * L rows.

    In the autograd graph, every tile's rows depend on the scalar `link`, which depends on the
    input. So the backward of `link` runs after that of all the tiles, and returns their sum.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.length, self.device = tensor.shape[1], tensor.device
        self.gradient = GradientSum(tensor)
        self.link: Tensor = _Link.apply(tensor, self.gradient)
        self._values = tensor.detach().flatten(0, 1)

    def rows(self, index: Tensor, values: Tensor | None = None) -> Tensor:
        """A copy of the rows at `index`. After `hand_over_values`, the caller supplies `values`."""
        values = self._values if values is None else values
        rows: Tensor = _Rows.apply(self.link, values, index, self.gradient)
        return rows

    def hand_over_values(self) -> Tensor:
        """Give up the `[B * L, H]` values, so that autograd can save them and later free them."""
        values = self._values
        del self._values
        return values


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gradient: GradientSum) -> Tensor:
        ctx.gradient = gradient
        return placeholder(tensor.device)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[Tensor, None]:
        return ctx.gradient.take(), None


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: Tensor, values: Tensor, index: Tensor, gradient: GradientSum
    ) -> Tensor:
        ctx.gradient, ctx.index = gradient, index
        return values.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[None, None, None, None]:
        ctx.gradient.add(ctx.index, gradients[0])
        return None, None, None, None
