"""Runs a `Reducer` over logits that exist in full, a tile of rows at a time.

Forward reduces each row that is not padding to the few numbers that the lattice needs, its *reduced
row* (`rows.py` lists the columns). Backward writes the gradient of the *kept* rows, and zeros
elsewhere. Temporary memory on the device stays at the size of a tile.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from transduct._arrays.torch_tensors import Torch, dtype_name
from transduct._loss.tiled.rows import Reducer, real_dtype_of
from transduct._loss.tiled.tiles import tile_size, tiles


class KeptRows(NamedTuple):
    """The N rows of the logits whose gradient is not negligible, as host tensors."""

    rows: Tensor  # `[N]` flat row numbers, in a numbering that counts padding too.
    labels: Tensor  # `[N]`: each row's next label, or blank.
    utterances: Tensor
    gradient: Tensor  # `[N, 4 + D]`: the gradient of their reduced rows.


class _Rows:
    """The rows of packed or padded logits with any strides, which are never copied whole."""

    def __init__(self, tensor: Tensor) -> None:
        with contextlib.suppress(RuntimeError):  # Its strides may not allow one index for a row.
            tensor = tensor.view(math.prod(tensor.shape[:-1]), tensor.shape[-1])
        self._tensor = tensor

    def places(self, rows: Tensor) -> Tensor:
        """The indices that `read` and `write` take for these flat row numbers, on the host."""
        if self._tensor.ndim == 2:
            return rows
        return torch.from_numpy(np.stack(np.unravel_index(rows.numpy(), self._tensor.shape[:3]), 1))

    def read(self, places: Tensor) -> Tensor:
        """A copy of the rows."""
        if self._tensor.ndim == 2:
            return self._tensor.index_select(0, places)
        return self._tensor[places.unbind(1)]

    def write(self, places: Tensor, values: Tensor) -> None:
        """Write the rows. An index that repeats, to fill the last tile, must repeat its values."""
        indices = (places,) if self._tensor.ndim == 2 else places.unbind(1)
        self._tensor.index_put_(indices, values.to(self._tensor.dtype))


def _tiles(logits: Tensor, *listed: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
    size = tile_size(len(listed[0]), logits.shape[-1], logits.device)
    return tiles(size, logits.device, *listed)


def reduce_rows(reducer: Reducer, logits: Tensor, rows: Tensor, labels: Tensor) -> NDArray[Any]:
    """The reduced rows of some rows of the logits, on the host."""
    width = 4 + len(reducer.duration_columns)
    reduced = np.empty((len(rows), width), dtype_name(real_dtype_of(logits.dtype)))
    source, listed = _Rows(logits), labels.long()
    for part, (places, tile_labels) in _tiles(logits, source.places(rows), listed):
        tile = reducer.reduce(source.read(places), tile_labels, overwrite=True)
        reduced[part] = tile.cpu().numpy()[: part.stop - part.start]
    return reduced


def _write_kept(
    reducer: Reducer, logits: Tensor, kept: KeptRows, upstream: Tensor, out: Tensor
) -> None:
    source, target = _Rows(logits), _Rows(out)
    listed = [kept.labels.long(), kept.utterances, kept.gradient, source.places(kept.rows)]
    # `both` ends up as the rows' indices in `logits` and in `out`, or one tensor that serves both.
    if (places := target.places(kept.rows)) is not listed[-1]:
        listed.append(places)
    for _, (labels, utterances, gradient, *both) in _tiles(logits, *listed):
        scale = upstream.index_select(0, utterances)
        tile = reducer.expand(source.read(both[0]), labels, gradient, scale, overwrite=True)
        target.write(both[-1], tile)


def make_gradient(
    reducer: Reducer, logits: Tensor, kept: KeptRows, upstream: Tensor, dtype: torch.dtype
) -> Tensor:
    """The gradient of the logits, scaled by the `[B]` upstream gradient, as a new tensor."""
    out = Torch(logits).empty(logits.shape, dtype_name(dtype)).zero_()
    _write_kept(reducer, logits, kept, upstream, out)
    return out


def write_gradient(
    reducer: Reducer, logits: Tensor, kept: KeptRows, upstream: Tensor, out: Tensor
) -> None:
    """As `make_gradient`, but into `out`, which may be the logits themselves."""
    _write_kept(reducer, logits, kept, upstream, out)
    # Only the other rows are zeroed, since zeroing all of `out` first could erase the logits.
    is_zero = np.ones(math.prod(out.shape[:-1]), np.bool_)
    is_zero[kept.rows.numpy()] = False
    target, zeros = _Rows(out), None
    for _, (places,) in _tiles(out, target.places(torch.from_numpy(is_zero.nonzero()[0]))):
        zeros = out.new_zeros(len(places), out.shape[-1]) if zeros is None else zeros
        target.write(places, zeros)
