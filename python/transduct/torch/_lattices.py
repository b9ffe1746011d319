"""The forward pass that all functions of stored logits share: losses, alignment and occupancy.

This is where such a call chooses between our C++ kernels (`_rnnt_ops.py`) and, on a device that has
none, PyTorch's operators (`_tiled/plain.py`).
"""

from typing import Any

import torch
from torch import Tensor

from transduct._arrays.route import uses_torch_operators
from transduct._loss.keywords import Options
from transduct.torch._rnnt_ops import rnnt_forward, rnnt_label_frames, rnnt_posteriors
from transduct.torch._tensors import check_tensors
from transduct.torch._tiled.plain import read_lattices, sum_lattices
from transduct.torch._workspace import sizes_of


class Lattices:
    """Sums the lattices of `logits` when constructed. `costs` is `[B]`, and differentiable.

    `starts` is given only with pruned logits, which have a few label positions for each frame. It
    is `[B, T]`: the first such position of each frame.
    """

    def __init__(
        self,
        logits: Tensor,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
        options: Options,
        *,
        windows: Tensor | None = None,
        starts: Tensor | None = None,
        inplace: bool = False,
    ) -> None:
        tensors = {
            "logits": logits,
            "targets": targets,
            "logit_lengths": logit_lengths,
            "target_lengths": target_lengths,
        }
        check_tensors(tensors, {"windows": windows})
        # A compiled graph would copy the logits before overwriting them, which saves nothing.
        inplace = bool(inplace) and not torch.compiler.is_compiling()
        self.costs: Tensor
        # `_on_host` is the `HostLattices` of PyTorch's operators, or None if our kernels have run.
        self._integers, self._on_host = (targets, windows), None
        if uses_torch_operators(logits):
            integers = {**tensors, "windows": windows}
            del integers["logits"]
            self.costs, self._on_host = sum_lattices(options, logits, integers, starts, inplace)
            return
        self.costs, workspace = rnnt_forward(
            options, **tensors, windows=windows, starts=starts, inplace=inplace
        )
        self._options, self._logits = options, logits
        self._kept = {"workspace": workspace, "starts": starts}

    def _saved(self) -> dict[str, Any]:
        return {"logits": self._logits.detach(), "sizes": sizes_of(*self._integers), **self._kept}

    def posteriors(self, frames: int, columns: int) -> Tensor:
        """`[B, frames, columns, 2]`: the chance of leaving each cell by a blank, and by a label."""
        if self._on_host is not None:
            return read_lattices(self._on_host, "posteriors", [len(self.costs), frames, columns, 2])
        found: Tensor = rnnt_posteriors(
            self._options, **self._saved(), frames=frames, columns=columns
        )
        return found

    def label_frames(self) -> Tensor:
        """The frame of each label in the shape of `targets`, or -1.

        Needs the option `best_path`.
        """
        if self._on_host is not None:
            return read_lattices(self._on_host, "label_frames", self._integers[0].shape)
        found: Tensor = rnnt_label_frames(self._options, **self._saved())
        return found
