"""Alignment from stored logits: the best path, and the probability of each lattice cell."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from transduct._loss.options import (
    ArcOptions,
    SigmaOption,
    SoftmaxOption,
    TdtOption,
    TopologyOptions,
)
from transduct.torch._keywords import TorchKeywords
from transduct.torch._lattices import Lattices

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _PathOptions(ArcOptions, TopologyOptions, SoftmaxOption, TdtOption, SigmaOption, total=False):
    """The options that change which paths exist, or their scores."""


_ALIGN = TorchKeywords("rnnt_align", _PathOptions)
_OCCUPANCY = TorchKeywords("rnnt_occupancy", _PathOptions)


def _frames_of(logits: Tensor, logit_lengths: Tensor) -> int:
    """T of the result: the padded number of frames or, for packed logits, the longest length."""
    if logits.ndim == 4:
        return logits.shape[1]
    # Without `validate` a length may be anything, so it is bounded by the number of rows.
    return max(0, min(max(logit_lengths.tolist(), default=0), len(logits)))


@torch.no_grad()
@_ALIGN.documented
def rnnt_align(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    blank: int,
    windows: Tensor | None = None,
    **options: "Unpack[_PathOptions]",
) -> tuple[Tensor, Tensor]:
    """Forced alignment: the likeliest path. The arguments are those of `rnnt_loss` or `tdt_loss`.

    Returns:
        The frame at which the path emits each label, as int64 in the shape of `targets` with -1 in
        the padding, and the path's `[B]` log-probability. An utterance with no path has -1 and
        -inf, and one whose loss would be NaN has -1 and NaN. Neither is differentiable.
    """
    checked = _ALIGN.check(options, blank, best_path=True)
    lattices = Lattices(logits, targets, logit_lengths, target_lengths, checked, windows=windows)
    return lattices.label_frames(), 0 - lattices.costs  # Unlike negation, this never gives -0.0.


@torch.no_grad()
@_OCCUPANCY.documented
def rnnt_occupancy(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    blank: int,
    windows: Tensor | None = None,
    **options: "Unpack[_PathOptions]",
) -> Tensor:
    """The probability that a path visits each cell. The arguments are those of `rnnt_align`.

    Returns:
        `[B, T, U+1]`, in the loss's dtype and zero in the padding. For packed logits, T is the
        longest length and U the width of `targets`. It is not differentiable.
    """
    checked = _OCCUPANCY.check(options, blank)
    lattices = Lattices(logits, targets, logit_lengths, target_lengths, checked, windows=windows)
    columns = logits.shape[2] if logits.ndim == 4 else targets.shape[1] + 1
    return lattices.posteriors(_frames_of(logits, logit_lengths), columns).sum(-1)
