"""The loss of stored logits on a device that our kernels don't support, without autograd.

1. The device reduces each cell's V logits to a few numbers (`rows.py`, `stored.py`).
2. The host rewrites those as the *short* logits of a tiny vocabulary that has the same loss
   (`short_logits.py`), and runs our ordinary CPU loss on them.
3. For backward, the device expands the short logits' gradient to V columns again, in the rows where
   it is not negligible.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transduct._arrays.torch_tensors import dtype_name
from transduct._loss.keywords import Options
from transduct._loss.tiled.arguments import Arguments, check_gradient
from transduct._loss.tiled.owners import owners_of
from transduct._loss.tiled.rows import Reducer, real_dtype_of
from transduct._loss.tiled.short_logits import ShortVocabulary
from transduct._loss.tiled.stored import KeptRows, make_gradient, reduce_rows, write_gradient

# In float32, a row's gradient counts as zero if no element exceeds this times min(1, the largest
# element of its utterance). Our kernels likewise skip a cell whose occupancy (the probability that
# a path visits it) is at most this.
_NEGLIGIBLE = 1e-12


class HostLattices:
    """Does steps 1 and 2 when constructed. `costs` is `[B]`, on the logits' device."""

    @np.errstate(all="ignore")
    def __init__(self, arguments: Arguments) -> None:
        logits, options = arguments.logits.detach(), arguments.options
        self._arguments, self._host, self._device = arguments, arguments.host, logits.device
        self._real = dtype_name(real_dtype_of(logits.dtype))
        self.reducer = reducer = Reducer(options, logits.shape[-1], logits.device)
        self._vocabulary = vocabulary = ShortVocabulary(options, reducer)
        targets = arguments.values("targets")
        self._targets = vocabulary.targets(targets)
        self._owners = owners = owners_of(
            logits.shape[:-1],
            np.where(self._targets < 0, reducer.blank, targets),  # Blank stands in for a bad label.
            arguments.values("logit_lengths"),
            arguments.values("target_lengths"),
            arguments.starts(),
            reducer.blank,
        )

        (rows,) = owners.is_cell.nonzero()
        labels = owners.labels[rows]
        reduced = reduce_rows(reducer, logits, torch.from_numpy(rows), torch.from_numpy(labels))
        # Columns 2 and 3 of the reduced rows, which backward needs again.
        self._others = np.zeros((len(owners.is_cell), 2), self._real)
        self._others[rows] = reduced[:, 2:4]
        self._short = np.zeros((len(owners.is_cell), vocabulary.size))
        self._short[rows] = vocabulary.logits(reduced, labels)
        del rows, labels, reduced

        short = self._host.view(self._short.reshape(*logits.shape[:-1], vocabulary.size), "logits")
        # The second `short` is the gradient's buffer, so backward works in place.
        self._call = arguments.plan(short, vocabulary.options, short, targets=self._targets)
        self._workspace = self._host.view(
            self._host.empty([self._call.workspace_size], "uint8"), "workspace"
        )
        self.costs = self._on_device(self._sum().astype(self._real))

    def _on_device(self, array: Any) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _sum(self) -> Any:
        """The float64 costs. One that overflows the loss's own dtype counts as no path."""
        costs = np.empty(len(self._targets))
        try:
            self._call.forward(self._workspace, loss=self._host.view(costs, "loss"))
        except ValueError as error:
            try:
                self._arguments.refuse_bad_integers()
            except ValueError as reworded:
                raise reworded from None
            raise error
        overflows = np.isfinite(costs) & (costs > np.finfo(self._real).max)
        # Sum again with those utterances' arcs closed, so that `zero_infinity` applies to them.
        if overflows.any():
            self._short[overflows[self._owners.utterances]] = -np.inf
            self._call.forward(self._workspace, loss=self._host.view(costs, "loss"))
        return costs

    @np.errstate(all="ignore")
    def kept_rows(self) -> KeptRows:
        """The rows whose gradient is not negligible.

        Call this once: it overwrites the short logits.
        """
        self._call.backward(self._workspace)  # The gradient takes the place of the short logits.
        utterances, sizes = self._owners.utterances, np.zeros(len(self._short))
        for column in self._short.T:
            np.maximum(sizes, np.abs(column), out=sizes)
        least = np.zeros(len(self._targets))  # For each utterance, the size that a row must exceed.
        if self._real == "float32" and self._arguments.options["fused_log_softmax"]:
            np.fmax.at(least, utterances, sizes)  # A cost near zero has a gradient near zero.
            least = _NEGLIGIBLE * np.minimum(least, 1)
        (rows,) = (~(sizes <= least[utterances])).nonzero()  # NaN is kept.
        gradient = self._vocabulary.reduced_gradient(self._short[rows], self._others[rows])
        kept = rows, self._owners.labels[rows], utterances[rows], gradient
        return KeptRows(*map(torch.from_numpy, kept))

    def read(self, name: str, shape: Sequence[int]) -> Tensor:
        """The result that C++'s `LatticeOutputs` calls `name`, on the logits' device."""
        is_real = name == "posteriors"
        out = np.empty(shape, np.float64 if is_real else np.int64)
        self._call.read_lattices(self._workspace, **{name: self._host.view(out, name)})
        return self._on_device(out.astype(self._real) if is_real else out)


@torch.no_grad()
def loss_and_gradient(
    options: Options, logits: Tensor, integers: Mapping[str, Any], out: Any
) -> tuple[Tensor, Tensor]:
    """What `transduct.rnnt_loss` returns."""
    arguments = Arguments(options, logits, integers, None)
    if out is not None:
        check_gradient(logits, out)
    lattices = HostLattices(arguments)
    costs, reducer, kept = lattices.costs, lattices.reducer, lattices.kept_rows()
    del lattices
    if out is None:
        return costs, make_gradient(reducer, logits, kept, torch.ones_like(costs), costs.dtype)
    write_gradient(reducer, logits, kept, torch.ones_like(costs), out)
    return costs, out
