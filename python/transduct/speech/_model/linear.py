"""Linear layers for inference on the CPU, whose products are oneDNN's."""

import functools
import math

import torch
from torch import Tensor, nn

from transduct._torch_internals import int8_linear, pack_int8_weight, pack_weight, packed_linear

_ROTATED_CHANNELS = 32
_ACTIVATION_LEVELS = 126  # A quotient that bfloat16 has rounded up must still fit in int8.
_OFFSET = 128  # oneDNN's fast kernels take unsigned activations.


class PackedLinear(nn.Module):
    """In float32 or bfloat16. On AMD's CPUs even float32 is faster here than in `nn.Linear`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, staging: Tensor) -> None:
        """`staging` has the layer's dtype, and holds the weight on its way to being packed.

        Layers share it, since a temporary for each would leave holes all over the heap.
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


def _quantise(rows: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """int8 values and the `[rows, 1]` steps that they count. This overwrites `rows`."""
    largest = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
    steps = largest.div_(levels).clamp_(min=1e-30)
    return rows.div_(steps).round_().to(torch.int8), steps


@functools.cache
def _weight_levels() -> int:
    """Without VNNI, pairs of products are summed in 16 bits, which only 7-bit weights fit in."""
    size = 256
    packed = pack_int8_weight(torch.full((size, size), 127, dtype=torch.int8))
    rows = torch.full((size, size), 255, dtype=torch.uint8)
    ones = torch.ones(size, dtype=torch.float32)
    sums = int8_linear(rows, packed, ones, 0 * ones, torch.float32)
    return 127 if (sums == size * 255 * 127).all() else 63


class Int8Linear(nn.Module):
    """With a step for each output channel, and for each frame, so frames stay independent.

    A few activations are far larger than the rest, and would make the step coarse. So each block
    of input channels is first rotated by a Hadamard matrix, which spreads them over the block. The
    weights are rotated likewise, which leaves the product as it was. No calibration is needed.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, staging: Tensor) -> None:
        super().__init__()
        self._block = math.gcd(weight.shape[1], _ROTATED_CHANNELS)
        rotation = _hadamard(self._block)
        self._rotate = PackedLinear(rotation, None, staging)
        rotated = packed_linear(weight.float().reshape(-1, self._block), rotation, None)
        values, steps = _quantise(rotated.view(weight.shape), _weight_levels())
        self._weight = pack_int8_weight(values)
        self._scales = steps.flatten() / self._block
        self._undo_offset = -_OFFSET * rotated.view(weight.shape).sum(1) * self._scales
        self._bias = None if bias is None else bias.to(staging.dtype, copy=True)

    def forward(self, inputs: Tensor) -> Tensor:
        rotated = self._rotate(inputs.reshape(-1, self._block)).view(-1, inputs.shape[-1])
        values, steps = _quantise(rotated, _ACTIVATION_LEVELS)
        unsigned = values.view(torch.uint8).bitwise_xor_(_OFFSET)
        outputs = int8_linear(unsigned, self._weight, self._scales, self._undo_offset, inputs.dtype)
        outputs.mul_(steps)
        if self._bias is not None:
            outputs.add_(self._bias)
        return outputs.view(*inputs.shape[:-1], -1)
