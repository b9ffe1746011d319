"""The backward pass of `tiled_rnnt_loss`, which holds one tile's activations at a time.

Forward calls the joiner under autograd on each tile of the *kept* cells, those whose gradient is
not negligible. It discards the logits and the saved tensors, and leaves this graph for each tile:

    input -> Side.link -> the tile's rows -> the joiner's own nodes -> _Tile -> sum -> _Costs

The values after `_Tile` are placeholders, which only order the nodes. In backward, `_Costs` runs
first, and stores the upstream gradient (that of the costs) in `Backward`. Each `_Tile` then calls
the joiner again, to restore the tensors that the joiner's nodes had saved, and sends those nodes
the gradient of the tile's logits. Autograd runs later nodes before earlier ones, so it finishes
each tile before it starts the next. `_loss/tiled/rows.py` defines *reduced rows*.
"""

import math
from typing import Any

import torch
from torch import Tensor

from transduct._loss.tiled.joint_lattice import Kept
from transduct._loss.tiled.rows import Reducer
from transduct._loss.tiled.tiles import tiles
from transduct._torch_internals import is_batch_of_gradients, next_node_number
from transduct.torch._tiled.any_joiner_calls import JoinerCalls, refuse_other_logits
from transduct.torch._tiled.any_joiner_graph import DroppedTensors, Float32Sums
from transduct.torch._tiled.any_joiner_heap import HeapTrimmer
from transduct.torch._tiled.any_joiner_sides import Side, placeholder


class Backward:
    """The state that one loss's autograd nodes share. `size` is the number of cells in a tile.

    It holds no reference to the nodes, so it is freed with them.
    """

    def __init__(
        self, calls: JoinerCalls, sides: tuple[Side, Side], reducer: Reducer, size: int
    ) -> None:
        self._calls, self._sides, self._reducer, self._size = calls, sides, reducer, size
        self._device = sides[0].device
        self._sums, self._heap = Float32Sums(), HeapTrimmer()
        # The key is the index of the tile's first cell.
        self._dropped: dict[int, DroppedTensors] = {}
        self._latest: DroppedTensors | None = None  # The tile whose saved tensors are restored.
        self._tiles_left = 0  # In this backward pass. The last tile lets go of `_tensors`.
        # The tensors that `_Costs` saves: the rows of the two inputs and, on the host, the kept
        # cells, their reduced rows and those rows' gradient. `begin` appends the upstream gradient.
        self._tensors: list[Tensor] = []

    def record(self, trial: Tensor, listed: Tensor, rows: Tensor, kept: Kept) -> Tensor:
        """Call the joiner on the kept cells, and return a scalar that depends on all the calls.

        `listed` is `[N, 4]`: each cell's encoder row, predictor row, label and utterance. `rows`
        are the reduced rows that those cells had in forward. `trial` is the result of the joiner's
        first call. It gets a gradient of zero, or of NaN if an utterance is NaN, so that the
        joiner's parameters have a gradient even on a rank that keeps no cell.
        """
        encoder, predictor = self._sides
        has_nan = bool(kept.nan_rows.any())
        if has_nan:
            encoder.gradient.nan_rows, predictor.gradient.nan_rows = kept.nan_rows.unbind(1)
        # The links are among the ends, so that both inputs get a gradient even if no cell is kept.
        ends = [encoder.link, predictor.link, _Trial.apply(trial, math.nan if has_nan else 0.0)]
        for part, (t, u, labels) in tiles(self._size, self._device, *listed.T[:3].contiguous()):
            inputs, dropped = (encoder.rows(t), predictor.rows(u)), DroppedTensors()
            first_node = next_node_number()
            with dropped.dropping():
                logits = self._calls(*inputs)
            if part.start == 0:  # Backward checks every tile, but an early error is easier to read.
                self._check(logits.detach(), labels, rows[part])
            if logits.requires_grad:
                self._sums.watch(logits, first_node)
                self._dropped[part.start] = dropped
                ends.append(_Tile.apply(logits, self, part))
            self._trim_heap()
        self._tensors = [*(x.hand_over_values() for x in self._sides), listed, rows, kept.gradient]
        return torch.stack(ends).sum()

    def attach(self, costs: Tensor, recorded: Tensor | None) -> Tensor:
        """Copy the host's costs to the device, as a function of the result of `record`."""
        tensors, self._tensors = self._tensors, []
        attached: Tensor = _Costs.apply(recorded, costs, self, tensors)
        return attached

    def _trim_heap(self) -> None:
        if self._device.type == "cpu":
            self._heap.between_tiles()

    def _check(self, logits: Tensor, labels: Tensor, first_rows: Tensor) -> None:
        rows = self._reducer.reduce(logits, labels).cpu()
        self._calls.compare(first_rows, rows[: len(first_rows)], "the second time")

    def begin(self, tensors: list[Tensor], upstream: Tensor) -> None:
        """Start a backward pass, and clear whatever an interrupted one has left."""
        if torch.is_grad_enabled():
            raise RuntimeError(
                "the transducer loss has no second derivative, so tiled_rnnt_loss refuses "
                "create_graph=True: take finite differences of its gradient"
            )
        if is_batch_of_gradients(upstream):
            raise RuntimeError("tiled_rnnt_loss takes no batch of gradients: take them in turn")
        self._sums.restart()
        self._tiles_left = len(self._dropped)
        self._tensors = [*tensors, upstream.cpu()] if self._dropped else []
        for side in self._sides:
            side.gradient.restart()

    def gradient_of_tile(self, part: slice) -> Tensor:
        """Call the joiner again on the kept cells `part`, and return its logits' gradient."""
        if self._latest is not None:
            self._latest.release()
        self._trim_heap()
        self._latest = dropped = self._dropped[part.start]
        encoded, predicted, listed, rows, gradient, upstream = self._tensors
        self._tiles_left -= 1
        if self._tiles_left == 0:
            self._tensors = []
        of_tile = *listed[part].T[:3].contiguous(), gradient[part]
        ((_, (t, u, labels, reduced)),) = tiles(self._size, self._device, *of_tile)
        scale = upstream.new_zeros(self._size)  # The rows that fill the last tile have no weight.
        scale[: part.stop - part.start] = upstream[listed[part, 3]]
        with torch.enable_grad():
            inputs = self._sides[0].rows(t, encoded), self._sides[1].rows(u, predicted)
        logits = dropped.remake(lambda: self._calls(*inputs))
        if logits is None:
            refuse_other_logits("in backward, or made them by other operations")
        self._check(logits, labels, rows[part])
        whole = self._reducer.expand(logits, labels, reduced, scale.to(self._device))
        return whole.to(logits.dtype)


class _Trial(torch.autograd.Function):
    """Sends the logits of the trial call a constant gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, gradient: float) -> Tensor:
        ctx.shape, ctx.dtype, ctx.gradient = logits.shape, logits.dtype, gradient
        return placeholder(logits.device)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor, None]:
        return gradients[0].new_full(ctx.shape, ctx.gradient, dtype=ctx.dtype), None


class _Tile(torch.autograd.Function):
    """Turns a tile's logits into a placeholder, and computes their gradient in backward."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, state: Backward, part: slice) -> Tensor:
        ctx.state, ctx.part = state, part
        return placeholder(logits.device)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[Tensor, None, None]:
        return ctx.state.gradient_of_tile(ctx.part), None, None


class _Costs(torch.autograd.Function):
    """Returns the costs that the host has computed, and starts the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, recorded: Tensor, costs: Tensor, state: Backward, tensors: list[Tensor]
    ) -> Tensor:
        ctx.state, ctx.dtype = state, recorded.dtype
        ctx.save_for_backward(*tensors)
        return costs.to(recorded.device, copy=True)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor, None, None, None]:
        ctx.state.begin(ctx.saved_tensors, gradients[0])
        return placeholder(gradients[0].device).to(ctx.dtype), None, None, None
