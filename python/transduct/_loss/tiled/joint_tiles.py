"""Computes the fused loss's joiner with PyTorch's operators, a tile of lattice cells at a time.

A cell's logits are `linear(dropout(activation(encoder_out[b, t] + predictor_out[b, u])))`. Forward
reduces them at once (see `rows.py`). Backward computes them again, for the cells that the lattice
has kept, and applies the chain rule by hand.

As in our kernels, the factors of a matrix product are rounded to `product_dtype` and then
multiplied in the dtype of the costs. A 16-bit product of PyTorch's would round the logits too.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from transduct._loss.keywords import Options
from transduct._loss.tiled.joint_activations import activation_of
from transduct._loss.tiled.joint_lattice import Cells, JointLattice, Kept
from transduct._loss.tiled.rows import Reducer
from transduct._loss.tiled.tiles import tile_size, tiles

# On the CPU a tile is this many times the usual size, since each tile reads the whole weight.
_LARGER_ON_THE_CPU = 8
_ARRAYS_OF_WIDTH_H = 6  # Backward holds at most this many `[cells, H]` arrays at once.
_SHORTEST_SHORTLIST = 32  # Shorter ones are padded to this many symbols, to share one shape.


def _product_dtype(options: Options, inputs: Mapping[str, Any], real: torch.dtype) -> torch.dtype:
    """The dtype that autocast chose, or else the inputs' if they agree, or else the costs'."""
    if name := options["product_dtype"]:
        autocast: torch.dtype = getattr(torch, name)
        return autocast
    dtypes = {x.dtype for x in inputs.values() if x is not None}
    return dtypes.pop() if len(dtypes) == 1 else real


class JoinerTiles:
    """The joiner for `inputs`, the four float tensors by name, which `lattice` has checked."""

    def __init__(
        self, options: Options, inputs: Mapping[str, Any], lattice: JointLattice, seed: int
    ) -> None:
        self._options, self._inputs, self._lattice, self._seed = options, inputs, lattice, seed
        self._real, self._device = lattice.real_dtype, inputs["encoder_out"].device
        self._factors = _product_dtype(options, inputs, self._real)
        self._activation = activation_of(options)
        self._encoded = inputs["encoder_out"].flatten(0, 1)
        self._predicted = inputs["predictor_out"].flatten(0, 1)
        self._weight = self._rounded(inputs["weight"])
        bias = inputs["bias"]
        self._bias = self._zeros(self._weight.shape[:1]) if bias is None else bias.to(self._real)

    def reduce(self, cells: Cells) -> Tensor:
        """The cells' reduced rows, on the host."""
        weight, bias = self._weight, self._bias
        if cells.symbols is not None:
            weight, bias = self._shortlisted(cells.symbols)
        reducer = Reducer({**self._options, "blank": cells.blank}, len(weight), self._device)
        count, width = len(cells.indices), 4 + self._lattice.durations
        rows = torch.empty(count, width, dtype=self._real, device="cpu")
        size = self._tile_size(count, len(weight))
        listed = self._places(cells.indices)
        for part, (frames, columns, labels) in tiles(size, self._device, *listed):
            activations = self._activation.value(self._sums(frames, columns))
            if self._options["dropout"] > 0:
                activations.mul_(self._dropout_factors(cells.indices[part], size))
            logits = torch.addmm(bias, self._rounded(activations), weight.t())
            reduced = reducer.reduce(logits, labels, overwrite=True)
            rows[part] = reduced.cpu()[: part.stop - part.start]
        return rows

    def gradients(self, kept: Kept, upstream: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
        """The gradients of the `wanted` inputs, each in its input's shape and dtype."""
        flat = {"encoder_out": self._encoded, "predictor_out": self._predicted}
        sums = {name: self._zeros(flat.get(name, self._inputs[name]).shape) for name in wanted}
        indices, symbols = kept.cells.indices, len(self._weight)
        reducer = Reducer(self._options, symbols, self._device)
        size, upstream = self._tile_size(len(indices), symbols), upstream.to(self._real)
        listed = *self._places(indices), indices[:, 0].long(), kept.gradient
        for part, tile in tiles(size, self._device, *listed):
            frames, columns, labels, utterances, gradient = tile
            scale = upstream.index_select(0, utterances)
            if part.stop - part.start < size:  # The last tile repeats its last cell.
                is_repeat = torch.arange(size, device="cpu") >= part.stop - part.start
                scale = scale.masked_fill(is_repeat.to(self._device), 0)
            before = self._sums(frames, columns)
            activations = self._activation.value(before)
            # Only the gradients of `encoder_out` and `predictor_out` need the slopes.
            slopes = self._activation.slope(before, activations) if flat.keys() & sums else 1.0
            if self._options["dropout"] > 0:
                factors = self._dropout_factors(indices[part], size)
                activations, slopes = activations.mul_(factors), factors.mul_(slopes)
            activations = self._rounded(activations)
            logits = torch.addmm(self._bias, activations, self._weight.t())
            of_logits = reducer.expand(logits, labels, gradient, scale, overwrite=True)
            if "bias" in sums:
                sums["bias"].add_(of_logits.sum(0))
            if "weight" in sums:
                sums["weight"].addmm_(of_logits.t(), activations)
            if flat.keys() & sums:
                of_sums = (of_logits @ self._weight).mul_(slopes)
                for name, rows in (("encoder_out", frames), ("predictor_out", columns)):
                    if name in sums:
                        sums[name].index_add_(0, rows, of_sums)
        return {name: self._finished(name, x, kept.nan_rows) for name, x in sums.items()}

    def _finished(self, name: str, sums: Tensor, nan_rows: Tensor) -> Tensor:
        """A gradient in its input's shape and dtype, with NaN where an utterance's loss is NaN."""
        given: Tensor = self._inputs[name]
        gradient = sums.view(given.shape).to(given.dtype)
        if not nan_rows.any():
            return gradient
        if name in ("weight", "bias"):
            return gradient.fill_(math.nan)
        counts = nan_rows[:, 0 if name == "encoder_out" else 1]
        is_nan = torch.arange(given.shape[1], device="cpu") < counts[:, None]
        return gradient.masked_fill(is_nan[:, :, None].to(self._device), math.nan)

    def _zeros(self, shape: torch.Size) -> Tensor:
        return torch.zeros(shape, dtype=self._real, device=self._device)

    def _rounded(self, factor: Tensor) -> Tensor:
        return factor.to(self._factors).to(self._real)

    def _tile_size(self, count: int, symbols: int) -> int:
        width = symbols + _ARRAYS_OF_WIDTH_H * self._weight.shape[1]
        larger = _LARGER_ON_THE_CPU if self._device.type == "cpu" else 1
        size = tile_size(count, width // larger, self._device)
        limit = self._options["scratch_limit"] or math.inf
        while size > 1 and size * width * self._real.itemsize > limit:
            size //= 2
        return size

    def _places(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each cell's rows in the two flat inputs, and its label."""
        b, t, u, labels = indices.long().unbind(1)
        frames, columns = (self._inputs[x].shape[1] for x in ("encoder_out", "predictor_out"))
        return b * frames + t, b * columns + u, labels.contiguous()

    def _sums(self, frames: Tensor, columns: Tensor) -> Tensor:
        """`[N, H]`: the activation's input, for the rows that `_places` gives."""
        sums: Tensor = self._encoded.index_select(0, frames).to(self._real)
        return sums.add_(self._predicted.index_select(0, columns).to(self._real))

    def _dropout_factors(self, indices: Tensor, size: int) -> Tensor:
        """`[size, H]`: 0 where dropped, else 1 / (1 - p).

        C++ draws the same mask as our kernels.
        """
        whole_tile = torch.cat([indices, indices[-1:].expand(size - len(indices), -1)])
        mask = self._lattice.dropout_mask(self._seed, whole_tile, self._weight.shape[1])
        kept = 1 - self._options["dropout"]
        return mask.to(self._device).to(self._real).mul_(1 / kept if kept > 0 else 0)

    def _shortlisted(self, symbols: Tensor) -> tuple[Tensor, Tensor]:
        """The weight's and bias's rows for `symbols`.

        Rows with a bias of -inf pad them to a power of two, since some devices compile each shape.
        """
        tokens = len(symbols) - self._lattice.durations
        extra = (1 << (max(len(symbols), _SHORTEST_SHORTLIST) - 1).bit_length()) - len(symbols)
        padded = torch.cat([symbols[:tokens], symbols[:1].expand(extra), symbols[tokens:]])
        is_extra = torch.zeros(len(padded), dtype=torch.bool, device="cpu")
        is_extra[tokens : tokens + extra] = True
        rows = padded.long().to(self._device)
        bias = self._bias.index_select(0, rows).masked_fill_(is_extra.to(self._device), -math.inf)
        return self._weight.index_select(0, rows), bias
