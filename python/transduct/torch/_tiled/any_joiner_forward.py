"""The forward pass of `tiled_rnnt_loss`, which never holds more than a tile of logits.

A *cell* is one (utterance, frame, label position), and a *tile* is the cells of one joiner call.

1. A *trial* call on copies of one cell shows V and the logits' dtype, and exposes dropout. It is
   made even for an empty batch, so that all ranks of a distributed job make it.
2. The joiner is called on every cell. Each cell's logits are reduced to the few numbers that the
   lattice needs (a *reduced row*, see `_loss/tiled/rows.py`), from which C++ computes the costs.
3. If a gradient is wanted, the lattice *keeps* the cells whose gradient is not negligible, and the
   joiner is called on those again to build the autograd graph (`any_joiner_backward.py`).
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from transduct._loss.keywords import Options
from transduct._loss.tiled.arguments import on_host
from transduct._loss.tiled.joint_lattice import Cells, JointLattice
from transduct._loss.tiled.rows import Reducer, real_dtype_of
from transduct._loss.tiled.tiles import tile_size, tiles
from transduct._torch_internals import next_node_number
from transduct.torch._schema import with_numbers
from transduct.torch._tiled.any_joiner_backward import Backward
from transduct.torch._tiled.any_joiner_calls import Joiner, JoinerCalls
from transduct.torch._tiled.any_joiner_graph import DroppedTensors
from transduct.torch._tiled.any_joiner_ranks import (
    CommunicationGuard,
    with_mixed_precision,
    without_data_parallel,
)
from transduct.torch._tiled.any_joiner_sides import Side
from transduct.torch._tiled.eager import runs_eagerly

_TRIAL_ROWS = 16  # Copies of one cell, enough for dropout to show.
_ROWS_OF_A_PRODUCT = 512  # With fewer, reading a layer's weight takes longer than multiplying.
_COPIES = 4  # Backward holds about this many copies of a tile's inputs and logits at once.


def _trial_utterance(encoder_out: Tensor, predictor_out: Tensor, frames: Tensor) -> int | None:
    """The first utterance that has a frame, or None. The lengths have not been checked yet."""
    if 0 in (encoder_out.shape[1], predictor_out.shape[1]) or frames.shape != encoder_out.shape[:1]:
        return None
    return next((b for b, count in enumerate(frames.tolist()) if count != 0), None)


def _trial_rows(side: Tensor, utterance: int | None) -> Tensor:
    """Copies of the utterance's first row, or of a made-up one. No gradient reaches `side`."""
    if utterance is None:
        row = torch.linspace(0.25, 0.75, side.shape[2], device="cpu").to(side.device, side.dtype)
    else:
        row = side.detach()[utterance, 0]
    rows = row.expand(_TRIAL_ROWS, -1).contiguous()
    # The clone is no leaf, so the joiner may change it in place, as it may a tile's rows.
    return rows.requires_grad_(side.requires_grad and torch.is_grad_enabled()).clone()


def _rows_of_a_tile(cells: int, widths: list[int], trial: Tensor, limit: int) -> int:
    """The number of cells in a tile, a power of two.

    `widths` are those of the joiner's two inputs and its output. `limit` is `scratch_limit`, in
    bytes, or 0 for none.
    """
    usual = tile_size(cells, max(widths), trial.device)
    rows = max(usual, min(_ROWS_OF_A_PRODUCT, tile_size(cells, 1, trial.device)))
    row_bytes = _COPIES * sum(widths) * real_dtype_of(trial.dtype).itemsize
    if 0 < limit < _TRIAL_ROWS * row_bytes:
        raise ValueError(
            f"scratch_limit is {limit} bytes, but the smallest tile needs {_TRIAL_ROWS * row_bytes}"
        )
    while 0 < limit < rows * row_bytes:
        rows //= 2
    return rows


class _AllCells:
    """Step 2: computes the reduced rows that the lattice asks for, and remembers them."""

    def __init__(
        self,
        calls: JoinerCalls,
        sides: tuple[Side, Side],
        reducer: Reducer,
        size: int,
        dtype: torch.dtype,
    ) -> None:
        self._columns, self._dtype = 4 + len(reducer.duration_columns), dtype
        self._calls, self._sides, self._reducer, self._size = calls, sides, reducer, size
        self._keys: list[Tensor] = []
        self._rows: list[Tensor] = []
        self.requires_grad = False
        # `_TRIAL_ROWS` evenly spaced cells, for `compare_with_trial`. None if there is no cell.
        self._spread: Tensor | None = None

    def listed(self, cells: Cells) -> Tensor:
        """Host `[N, 4]`: each cell's encoder row, predictor row, label and utterance."""
        b, t, u, label = cells.indices.long().unbind(1)
        encoder, predictor = self._sides
        return torch.stack([b * encoder.length + t, b * predictor.length + u, label, b], 1)

    def _key(self, listed: Tensor) -> Tensor:
        """A number for each cell that increases in the lattice's order, for a binary search."""
        columns = self._sides[1].length
        return listed[:, 0] * columns + listed[:, 1] % columns

    def reduce(self, cells: Cells) -> Tensor:
        """The cells' reduced rows, on the host."""
        listed, (encoder, predictor) = self.listed(cells), self._sides
        reduced = torch.empty(len(listed), self._columns, dtype=self._dtype, device="cpu")
        for part, (t, u, labels) in tiles(self._size, encoder.device, *listed.T[:3].contiguous()):
            # Gradients stay enabled, so that the joiner runs the same code as in step 3, and so
            # that `requires_grad` shows whether it has anything to train.
            rows = encoder.rows(t), predictor.rows(u)
            with DroppedTensors().dropping():
                logits = self._calls(*rows)
            self.requires_grad |= logits.requires_grad
            logits = logits.detach()
            reduced[part] = self._reducer.reduce(logits, labels).cpu()[: part.stop - part.start]
        step = torch.arange(_TRIAL_ROWS, device="cpu") * (len(listed) - 1) // (_TRIAL_ROWS - 1)
        self._spread = listed[step]
        self._keys.append(self._key(listed))
        self._rows.append(reduced)
        return reduced

    def compare_with_trial(self, trial: Tensor, utterance: int | None) -> None:
        """Raise if the trial's cell has other logits beside other cells, as under a batch norm."""
        if self._spread is None or utterance is None:
            return
        # The first of the cells becomes the trial's: frame 0 and label position 0 of `utterance`.
        self._spread[0, :2] = torch.tensor(
            [utterance * x.length for x in self._sides], device="cpu"
        )
        rows = (x.rows(self._spread[:, i].to(x.device)) for i, x in enumerate(self._sides))
        with DroppedTensors().dropping():
            logits = self._calls(*rows)
        alone, beside = (x.detach().cpu()[0].double() for x in (trial, logits))
        self._calls.compare(alone, beside, "for a cell when the other cells of the call changed")

    def rows_of(self, listed: Tensor) -> Tensor:
        """The reduced rows that `reduce` computed for the cells `listed`."""
        if not self._rows:
            return torch.empty(0, device="cpu")
        return torch.cat(self._rows)[torch.searchsorted(torch.cat(self._keys), self._key(listed))]


def _make_trial(
    joiner: Joiner,
    calls: JoinerCalls,
    guard: CommunicationGuard,
    inputs: Sequence[Tensor],
    utterance: int | None,
) -> Tensor:
    """Step 1, which returns the trial's logits.

    `calls` bypasses a DistributedDataParallel round the joiner. Such a wrapper is called once here,
    because it averages gradients only after its own forward.
    """
    first_node = next_node_number()
    rows = [_trial_rows(x, utterance) for x in inputs]
    with guard.watching(is_first_call=True):
        logits = calls(*rows)
    guard.check_backward(logits, first_node)
    shown = logits.detach().cpu().double()
    calls.compare(shown[:-1], shown[1:], "for two copies of one cell")
    if without_data_parallel(joiner) is joiner:
        return logits
    return JoinerCalls(joiner, logits.device)(*(_trial_rows(x, utterance) for x in inputs))


@runs_eagerly
def any_joiner_costs(
    joiner: Joiner,
    encoder_out: Tensor,
    predictor_out: Tensor,
    named_integers: Mapping[str, Tensor | None],
    options: Options,
) -> Tensor:
    """The `[B]` costs. `named_integers` holds the targets, the two lengths and the windows."""
    device, inner = encoder_out.device, without_data_parallel(joiner)
    calls = JoinerCalls(with_mixed_precision(inner), device)
    integers = [on_host(x, name, device) for name, x in named_integers.items()]
    utterance = _trial_utterance(encoder_out, predictor_out, integers[1])
    # The limit bounds the tiles, so C++ is given none.
    limit, options = options["scratch_limit"], with_numbers({**options, "scratch_limit": 0})
    with CommunicationGuard(inner) as guard:
        trial = _make_trial(joiner, calls, guard, (encoder_out, predictor_out), utterance)
        cells, symbols = (*encoder_out.shape[:2], predictor_out.shape[1]), trial.shape[1]
        real_dtype = real_dtype_of(trial.dtype)
        lattice = JointLattice.of_logits(options, (*cells, symbols), real_dtype, *integers)
        widths = [encoder_out.shape[2], predictor_out.shape[2], symbols]
        size = _rows_of_a_tile(math.prod(cells), widths, trial, limit)
        sides, reducer = (Side(encoder_out), Side(predictor_out)), Reducer(options, symbols, device)

        all_cells = _AllCells(calls, sides, reducer, size, real_dtype)
        with guard.watching(is_first_call=False):
            costs = lattice.forward(all_cells.reduce, for_backward=torch.is_grad_enabled())
        all_cells.compare_with_trial(trial, utterance)
        needs = [x.requires_grad for x in (trial, encoder_out, predictor_out)]
        if not torch.is_grad_enabled() or not (any(needs) or all_cells.requires_grad):
            return costs.to(device)

        kept = lattice.kept()
        listed = all_cells.listed(kept.cells)
        backward = Backward(calls, sides, reducer, size)
        # Leaving the block puts FSDP's backward hooks on `guard.output`, and may replace it.
        guard.output = backward.record(trial, listed, all_cells.rows_of(listed), kept)
    return backward.attach(costs, guard.output)
