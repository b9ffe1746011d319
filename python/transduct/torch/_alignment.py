"""Where a model puts the labels: its best path, and how likely each cell is."""

import torch
from torch import Tensor

from transduct._loss.options import check_options
from transduct.torch._rnnt import lattices_of


def _frames_of(logits: Tensor, logit_lengths: Tensor) -> int:
    """The padded length or, for packed logits, the longest."""
    if logits.ndim == 4:
        return logits.shape[1]
    return max(0, min(max(logit_lengths.tolist(), default=0), len(logits)))


@torch.no_grad()
def rnnt_align(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    blank: int,
    fused_log_softmax: bool = True,
    delay_penalty: float = 0.0,
    topology: str = "regular",
    windows: Tensor | None = None,
    hat: bool = False,
    validate: bool = True,
    allow_blank_label: bool = False,
) -> tuple[Tensor, Tensor]:
    """Forced alignment: the likeliest path. The arguments are those of `rnnt_loss`.

    Returns:
        The frame at which the path emits each label, as int64 in the shape of `targets` with -1 in
        the padding, and the path's `[B]` log-probability. An utterance with no path has -1 and
        -inf, and one whose loss would be NaN has -1 and NaN. Neither is differentiable.
    """
    options = check_options(
        blank,
        fused_log_softmax=fused_log_softmax,
        allow_blank_label=allow_blank_label,
        validate=validate,
        delay_penalty=delay_penalty,
        topology=topology,
        hat=hat,
        best_path=True,
    )
    lattices = lattices_of(logits, (targets, logit_lengths, target_lengths), windows, options)
    frames = _frames_of(logits, logit_lengths)
    emitted = lattices.posteriors(frames, targets.shape[1])[..., 1] == 1
    numbers = torch.arange(1, frames + 1, device=logits.device)[:, None]
    return (emitted * numbers).sum(1) - 1, 0 - lattices.costs


@torch.no_grad()
def rnnt_occupancy(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    blank: int,
    fused_log_softmax: bool = True,
    delay_penalty: float = 0.0,
    topology: str = "regular",
    windows: Tensor | None = None,
    hat: bool = False,
    validate: bool = True,
    allow_blank_label: bool = False,
) -> Tensor:
    """The probability that a path visits each cell. The arguments are those of `rnnt_loss`.

    Returns:
        `[B, T, U+1]`, in the loss's dtype and zero in the padding. For packed logits, T is the
        longest length and U the width of `targets`. It is not differentiable.
    """
    options = check_options(
        blank,
        fused_log_softmax=fused_log_softmax,
        allow_blank_label=allow_blank_label,
        validate=validate,
        delay_penalty=delay_penalty,
        topology=topology,
        hat=hat,
    )
    lattices = lattices_of(logits, (targets, logit_lengths, target_lengths), windows, options)
    columns = logits.shape[2] if logits.ndim == 4 else targets.shape[1] + 1
    return lattices.posteriors(_frames_of(logits, logit_lengths), columns).sum(-1)
