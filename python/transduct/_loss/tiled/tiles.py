"""Cuts a list of cells into tiles of one size, since some devices compile for each shape."""

from collections.abc import Iterator

import torch
from torch import Tensor

# How many numbers a tile holds. A CPU's tile should fit in its cache, and an accelerator's should
# take longer to compute than to launch.
_ON_THE_CPU, _ON_AN_ACCELERATOR = 2**19, 2**24
_FEWEST_ROWS = 16  # A shorter list is padded to this, and a narrower row counts as this wide.


def tile_size(count: int, width: int, device: torch.device) -> int:
    """How many rows a tile has, for `count` rows of `width` numbers. It is a power of two."""
    numbers = _ON_THE_CPU if device.type == "cpu" else _ON_AN_ACCELERATOR
    most = 1 << (max(numbers // max(width, _FEWEST_ROWS), 1).bit_length() - 1)
    return min(most, 1 << (max(count, _FEWEST_ROWS) - 1).bit_length())


def tiles(size: int, device: torch.device, *listed: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
    """Cut the host tensors `listed` into tiles of `size` rows.

    Yields each tile's slice, and its rows of each tensor on the device. The last tile is filled by
    repeating its last row, so a caller that adds up rows must give the repeats a weight of zero.
    """
    count = len(listed[0])
    for first in range(0, count, size):
        part = slice(first, min(first + size, count))
        if first + size <= count:
            yield part, [x[part].to(device) for x in listed]
        else:
            index = torch.arange(first, first + size, device="cpu").clamp_(max=count - 1)
            yield part, [x.index_select(0, index).to(device) for x in listed]
