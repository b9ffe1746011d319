"""Sums the lattices on the host, for a loss whose logits Python computes on demand.

This wraps C++'s `JointPlan` with an `ExternalJoiner`. The plan calls back with a list of lattice
cells, and Python returns their *reduced rows*: the few numbers that the lattice needs of each
cell's logits (see `rows.py`). To save work, the plan may ask for only a *shortlist* of symbols in
place of the whole vocabulary. Every tensor that this module returns is on the host.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from transduct import _core
from transduct._arrays.torch_tensors import Torch, dtype_name
from transduct._loss.keywords import Options


class Cells(NamedTuple):
    """Some cells, ordered by b, t and u, and the columns of their logits.

    Attributes:
        indices: `[N, 4]` int32: b, t, u, and the column of the label, or of blank if there is none.
        blank: The column of blank.
        symbols: Each column's symbol, or None for the whole vocabulary. Durations come last.
    """

    indices: Tensor
    blank: int
    symbols: Tensor | None = None


class Kept(NamedTuple):
    """The cells that backward must visit, and their gradient.

    `cells` are those whose gradient `tolerance` does not allow us to skip. `gradient` is that of
    their reduced rows, not yet scaled by the gradient of the costs.

    `nan_rows` is `[B, 2]`: how many leading rows of an utterance get NaN in the gradients of
    `encoder_out` and of `predictor_out`. If any row does, so do the joiner's parameters.
    """

    cells: Cells
    gradient: Tensor
    nan_rows: Tensor


Reduce = Callable[[Cells], Tensor]  # Returns the cells' reduced rows, on any device.


def layout_view(name: str, dtype: torch.dtype, shape: Sequence[int]) -> _core.View:
    """A view with no data. The plan needs only the shapes and dtypes of the float inputs."""
    return _core.View(name, (), 0, dtype_name(dtype), shape, [], -1)


def _on_host(integers: Any) -> Any:
    return integers.cpu() if isinstance(integers, Tensor) else integers


def _int32(data: bytearray) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.int32))


class JointLattice:
    """The lattices of one batch. The constructor raises what the CPU's kernels would.

    Args:
        options: Checked ones, with numbers in place of tensors.
        inputs: The `layout_view` of each float input, by name.
        integers: `targets`, `logit_lengths`, `target_lengths` and `windows`, on any device.
        takes_shortlists: Whether the `reduce` of `forward` and `align` may get a shortlist.
    """

    def __init__(
        self,
        options: Options,
        inputs: Mapping[str, _core.View],
        integers: Sequence[Any],
        *,
        takes_shortlists: bool,
    ) -> None:
        self._host = Torch(torch.empty(0, device="cpu"))
        views = self._host.integer_views(*map(_on_host, integers))
        self._call = _core.JointCall(
            _core.JoinerViews(**inputs), views, dict(options), self._host.execution()
        )
        self._batch, self._takes_shortlists = views.batch, takes_shortlists
        self.real_dtype: torch.dtype = getattr(torch, self._call.loss_dtype)
        self.durations = len(options["durations"])
        self._blank: int = options["blank"] % (inputs["weight"].shape[0] - self.durations)
        self.workspace: Tensor | None = None  # The lattices of the latest forward, as opaque bytes.

    @classmethod
    def of_logits(
        cls, options: Options, shape: Sequence[int], real_dtype: torch.dtype, *integers: Any
    ) -> "JointLattice":
        """The lattices of any joiner whose padded logits would have `shape`.

        No shortlist is used, so each cell is asked for once.
        """
        batch, frames, columns, symbols = shape
        if symbols <= len(options["durations"]):
            raise ValueError(
                f"the joiner's output has {symbols} symbols, but needs more than the "
                f"{len(options['durations'])} that durations take"
            )
        # The plan never runs its own joiner, so a width H of 1 will do.
        shapes = {
            "encoder_out": [batch, frames, 1],
            "predictor_out": [batch, columns, 1],
            "weight": [symbols, 1],
        }
        inputs = {name: layout_view(name, real_dtype, x) for name, x in shapes.items()}
        return cls(options, inputs, integers, takes_shortlists=False)

    def forward(self, reduce: Reduce, for_backward: bool = True) -> Tensor:
        """The `[B]` costs. `reduce` is called on this thread, and what it raises passes through."""
        # `run` computes only the costs, and leaves nothing for `kept`.
        return self._run(self._call.forward if for_backward else self._call.run, reduce, {})

    def align(self, reduce: Reduce, **outputs: Tensor) -> Tensor:
        """Fill `outputs`, which are named as in C++'s `LatticeOutputs`, and return the costs."""
        return self._run(self._call.align, reduce, outputs)

    def statistics(self) -> _core.JointStatistics:
        """How much work `forward` has found."""
        return self._call.statistics(self._host.view(self.workspace, "workspace"))

    def kept(self) -> Kept:
        """After `forward`: the cells that backward must visit, and their gradient."""
        count = self.statistics().backward_cells
        indices = self._host.empty([count, 4], "int32")
        gradient = self._host.empty([count, 4 + self.durations], self._call.loss_dtype)
        nan_rows = self._host.empty([self._batch, 2], "int32")
        buffers = (self.workspace, indices, gradient, nan_rows)
        self._call.read_kept_cells(*(self._host.view(x, "kept") for x in buffers))
        return Kept(Cells(indices, self._blank), gradient, nan_rows)

    def dropout_mask(self, seed: int, indices: Tensor, hidden: int) -> Tensor:
        """`[N, H]`, true where our kernels' dropout keeps an activation of these cells."""
        mask = self._host.empty([len(indices), hidden], "uint8")
        cells = self._host.view(indices.contiguous(), "cells")
        self._call.write_dropout_mask(seed, cells, self._host.view(mask, "mask"))
        return mask.view(torch.bool)

    def _run(self, phase: Any, reduce: Reduce, outputs: Mapping[str, Tensor]) -> Tensor:
        host = self._host

        def answer(cells: bytearray, shortlist: bytearray, blank: int) -> _core.View:
            # The bytes are the int32 fields of `Cells`. No shortlist means the whole vocabulary.
            symbols = _int32(shortlist) if shortlist else None
            rows = reduce(Cells(_int32(cells).view(-1, 4), blank, symbols))
            return host.view(rows.to("cpu", self.real_dtype).contiguous(), "rows")

        costs = host.empty([self._batch], self._call.loss_dtype)
        self.workspace = host.empty([self._call.workspace_size], "uint8")
        phase(
            workspace=host.view(self.workspace, "workspace"),
            scratch=host.view(host.empty([self._call.scratch_size], "uint8"), "scratch"),
            loss=host.view(costs, "loss"),
            seed_offset=None,
            joiner=_core.ExternalJoiner(answer, self._takes_shortlists, 4 + self.durations),
            **{name: host.view(x, name) for name, x in outputs.items()},
        )
        return costs
