"""Linear layers for inference on the CPU, which use oneDNN's matrix products."""

import functools
import math

import torch
from torch import Tensor, nn

from transduct._torch_internals import int8_linear, pack_int8_weight, pack_weight, packed_linear

_ROTATED_CHANNELS = 32
# This many rows of a weight serve to estimate the size of each input channel's weights.
_SAMPLED_OUTPUTS = 256
_LEVELS = 126  # The int8 levels on each side of 0. One is spare, for what rounding adds.
_OFFSET = 128  # oneDNN's fast kernels take unsigned activations.


class PackedLinear(nn.Module):
    """A layer in float32 or bfloat16. On AMD's CPUs it beats `nn.Linear` even in float32."""

    def __init__(self, weight: Tensor, bias: Tensor | None, staging: Tensor) -> None:
        """`staging` is a buffer of the layer's dtype, which holds the weight before it is packed.

        Layers share the buffer, since a temporary for each would fragment the heap.
        """
        super().__init__()
        if staging.dtype == torch.float32:
            self._weight = weight.detach().contiguous()  # Packing would gain nothing.
        else:
            self._weight = pack_weight(staging.resize_(weight.shape).copy_(weight))
        self._bias = None if bias is None else bias.to(staging.dtype, copy=True)

    def forward(self, inputs: Tensor) -> Tensor:
        return packed_linear(inputs.contiguous(), self._weight, self._bias)


@functools.cache
def _hadamard(size: int) -> Tensor:
    """Orthogonal rows of ±1. Each has a fixed random sign, so that a mean is spread out too."""
    matrix = torch.ones(1, 1, dtype=torch.float32)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix * (2 * torch.randint(2, (size,), generator=torch.Generator().manual_seed(0)) - 1)


def _largest(rows: Tensor) -> Tensor:
    """`[rows, 1]`: the greatest magnitude in each row, which is never 0."""
    return torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_(min=1e-30)


@functools.cache
def _pairs_saturate() -> bool:
    """Whether int8 products overflow: without VNNI, oneDNN sums each two of them in 16 bits."""
    size = 256
    packed = pack_int8_weight(torch.full((size, size), _LEVELS, dtype=torch.int8))
    rows = torch.full((size, size), 255, dtype=torch.uint8)
    ones = torch.ones(size, dtype=torch.float32)
    sums = int8_linear(rows, packed, ones, 0 * ones, torch.float32)
    return bool((sums != size * 255 * _LEVELS).any())


def _weight_steps(weight: Tensor) -> Tensor:
    """The quantisation step of each row.

    Where pairs of products saturate, the sum of two neighbouring weights must fit in int8 too.
    """
    largest = _largest(weight)
    if _pairs_saturate():
        largest = torch.maximum(largest, _largest(weight[:, :-1:2] + weight[:, 1::2]))
    return largest / _LEVELS


class Int8Linear(nn.Module):
    """A layer in int8, with a quantisation step for each output channel and for each frame.

    A few activations are far larger than the rest, and would make the step coarse. Two changes of
    basis mend that without calibration, and the weights undo both. Channels with small weights,
    which tend to have the large activations, are scaled down. Then each block of channels is
    rotated by a Hadamard matrix, which spreads a large activation over its block.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, staging: Tensor) -> None:
        super().__init__()
        sizes = weight[:_SAMPLED_OUTPUTS].abs().mean(0) + 1e-30
        self._balance = (sizes / sizes.mean()).sqrt().clamp(1 / 4, 4).to(staging.dtype)
        self._block = math.gcd(weight.shape[1], _ROTATED_CHANNELS)
        rotation = _hadamard(self._block)
        self._rotate = PackedLinear(rotation, None, staging)
        blocks = (weight / self._balance.float()).reshape(-1, self._block)
        rotated = packed_linear(blocks, rotation, None).view(weight.shape)
        steps = _weight_steps(rotated)
        values = rotated.div_(steps).round_()
        self._weight = pack_int8_weight(values.to(torch.int8))
        # Rotating both factors multiplies their product by the block's size.
        self._scales = steps.flatten() / self._block
        self._undo_offset = -_OFFSET * values.sum(1) * self._scales
        self._bias = None if bias is None else bias.to(staging.dtype, copy=True)

    def forward(self, inputs: Tensor) -> Tensor:
        blocks = (inputs * self._balance).reshape(-1, self._block)
        rotated = self._rotate(blocks).view(-1, inputs.shape[-1])
        steps = _largest(rotated).div_(_LEVELS)
        values = rotated.div_(steps).round_().to(torch.int8)
        # Flipping the top bit adds `_OFFSET`, and the bias `_undo_offset` takes it out again.
        unsigned = values.view(torch.uint8).bitwise_xor_(_OFFSET)
        outputs = int8_linear(unsigned, self._weight, self._scales, self._undo_offset, inputs.dtype)
        outputs.mul_(steps)
        if self._bias is not None:
            outputs.add_(self._bias)
        return outputs.view(*inputs.shape[:-1], -1)
