"""The losses whose arcs may take several frames: token-and-duration, and multi-blank."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from transduct._loss.options import DurationOptions, check_omega
from transduct.torch._keywords import TorchKeywords
from transduct.torch._lattices import Lattices
from transduct.torch._reduction import check_reduction, reduce

if TYPE_CHECKING:
    from typing_extensions import Unpack

_TDT = TorchKeywords("tdt_loss", DurationOptions)
_MULTI_BLANK = TorchKeywords("multiblank_loss", DurationOptions)


def draws_plain_loss(omega: float, durations: Iterable[int] | None) -> bool | Tensor:
    """Whether this call of a TDT loss is the plain loss, which has the probability `omega`.

    For an `omega` of 0 or 1 the result is a bool, and nothing is drawn. Otherwise it is a tensor,
    so that a compiled graph can hold the draw. The draw uses PyTorch's generator, whose state
    checkpointing restores for its second forward pass.
    """
    omega = check_omega(omega, has_durations=durations is not None)
    if omega == 0 or omega == 1:
        return omega == 1
    return torch.rand((), dtype=torch.float32, device="cpu") < omega


@_TDT.documented
def tdt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    durations: Iterable[int],
    blank: int,
    omega: float = 0.0,
    reduction: str | None = "mean",
    inplace: bool = False,
    **options: "Unpack[DurationOptions]",
) -> Tensor:
    """The token-and-duration transducer (TDT) loss.

    An arc emits a token and moves on by a duration, and scores the sum of their log-probabilities.
    A blank needs a duration of at least 1, and a path ends with a blank that lands exactly on T.

    Args:
        logits: As for `rnnt_loss`. The last `len(durations)` columns have their own softmax.
        durations: Up to 32 different numbers of frames, such as `[0, 1, 2, 3, 4]`.
        blank: The blank token. A negative one counts from the last token.
        omega: The chance, by PyTorch's generator, that this call is the plain loss of the
            tokens, with no `sigma` and a zero gradient for the durations.

    The others are those of `rnnt_loss`. `fastemit_lambda` and `clamp` touch only the tokens.
    """
    if durations is None:
        raise TypeError("durations must be a sequence of integers, not None")
    checked = _TDT.check(
        options, blank, durations=durations, ignore_durations=draws_plain_loss(omega, durations)
    )
    check_reduction(reduction)
    lattices = Lattices(logits, targets, logit_lengths, target_lengths, checked, inplace=inplace)
    return reduce(lattices.costs, target_lengths, reduction)


@_MULTI_BLANK.documented
def multiblank_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    big_blank_durations: Iterable[int],
    blank: int,
    reduction: str | None = "mean",
    inplace: bool = False,
    **options: "Unpack[DurationOptions]",
) -> Tensor:
    """The multi-blank transducer loss, in which big blanks take several frames.

    A path ends with a blank of any size that lands exactly on T.

    Args:
        big_blank_durations: Up to 32 different numbers of frames, such as `[2, 4, 8]`. Big blank
            i is column `blank - 1 - i`.
        blank: The blank of one frame. A negative one counts from the end.

    The others are those of `rnnt_loss`.
    """
    if big_blank_durations is None:
        raise TypeError("big_blank_durations must be a sequence of integers, not None")
    checked = _MULTI_BLANK.check(options, blank, big_blank_durations=big_blank_durations)
    check_reduction(reduction)
    lattices = Lattices(logits, targets, logit_lengths, target_lengths, checked, inplace=inplace)
    return reduce(lattices.costs, target_lengths, reduction)
