"""Forced alignment and occupancy with the joiner inside, so that the logits are never made."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from transduct._arrays.route import uses_torch_operators
from transduct._loss.options import FusedLossOptions
from transduct.torch._joint import joint_arguments
from transduct.torch._joint_ops import joint_best_path, joint_occupancy
from transduct.torch._keywords import TorchKeywords
from transduct.torch._tiled.joint import tiled_best_path, tiled_occupancy

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ALIGN = TorchKeywords("joint_rnnt_align", FusedLossOptions)
_OCCUPANCY = TorchKeywords("joint_rnnt_occupancy", FusedLossOptions)


class Alignment(NamedTuple):
    """The best path of each utterance. The first three are in the shape of `targets`.

    Attributes:
        frames: The frame at which each label is emitted. It is -1 in the padding, where the next
            two are 0.
        durations: The frames that it takes: 0 under RNN-T, 1 if modified or constrained, any under
            TDT.
        confidences: Its probability at that frame.
        score: `[B]`: the path's log-probability, with `sigma` and `delay_penalty`. An utterance
            with no path has -inf, one whose loss would be NaN has NaN, and both are all padding.
    """

    frames: Tensor
    durations: Tensor
    confidences: Tensor
    score: Tensor


def _without_gradient_options(options: dict[str, Any]) -> dict[str, Any]:
    """Turns off the options that serve only training, so that a loss's keywords can be reused."""
    return {**options, "clamp": -1.0, "fastemit_lambda": 0.0, "zero_infinity": False}


@torch.no_grad()
@_ALIGN.documented
def joint_rnnt_align(
    encoder_out: Tensor,
    predictor_out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    blank: int,
    training: bool = False,
    windows: Tensor | None = None,
    **options: "Unpack[FusedLossOptions]",
) -> Alignment:
    """Forced alignment: the likeliest path. The arguments are those of `joint_rnnt_loss`.

    `training` is false by default, so nothing is dropped. `clamp`, `fastemit_lambda` and
    `zero_infinity` have no effect. The path is exact at any `tolerance`, and not differentiable.
    """
    integers = targets, logit_lengths, target_lengths, windows
    checked = _without_gradient_options(_ALIGN.check(options, blank, best_path=True))
    checked, tensors = joint_arguments(
        checked, (encoder_out, predictor_out, weight, bias), *integers, training
    )
    best_path = tiled_best_path if uses_torch_operators(encoder_out) else joint_best_path
    frames, durations, confidences, costs = best_path(checked, **tensors)
    return Alignment(frames, durations, confidences, 0 - costs)


@torch.no_grad()
@_OCCUPANCY.documented
def joint_rnnt_occupancy(
    encoder_out: Tensor,
    predictor_out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    blank: int,
    training: bool = False,
    windows: Tensor | None = None,
    **options: "Unpack[FusedLossOptions]",
) -> Tensor:
    """The probability that a path visits each cell. The arguments are as for `joint_rnnt_align`.

    Returns:
        `[B, T, U+1]`, in the loss's dtype and zero in the padding. Each entry is within
        `tolerance` of the exact one. It is not differentiable.
    """
    integers = targets, logit_lengths, target_lengths, windows
    checked = _without_gradient_options(_OCCUPANCY.check(options, blank))
    checked, tensors = joint_arguments(
        checked, (encoder_out, predictor_out, weight, bias), *integers, training
    )
    find = tiled_occupancy if uses_torch_operators(encoder_out) else joint_occupancy
    occupancy: Tensor = find(checked, **tensors)
    return occupancy
