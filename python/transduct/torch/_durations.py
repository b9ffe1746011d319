"""The losses whose arcs may take several frames: token-and-duration, and multi-blank."""

import random
from collections.abc import Iterable

from torch import Tensor

from transduct._loss.options import check_options
from transduct._runtime.arguments import real
from transduct.torch._rnnt import loss_of_logits


def draws_plain_loss(omega: float) -> bool:
    """True with the chance `omega`. It takes a number from `random` only if that is in doubt."""
    if not 0 <= real(omega, "omega") <= 1:
        raise ValueError(f"omega is {omega}, but must be from 0 to 1")
    return bool(omega == 1 or (omega > 0 and random.random() < omega))


def tdt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    durations: Iterable[int],
    blank: int,
    sigma: float = 0.0,
    omega: float = 0.0,
    reduction: str | None = "mean",
    fastemit_lambda: float = 0.0,
    clamp: float = -1,
    inplace: bool = False,
    zero_infinity: bool = False,
    validate: bool = True,
    allow_blank_label: bool = False,
) -> Tensor:
    """The token-and-duration transducer (TDT) loss.

    An arc emits a token and moves on by a duration, and scores the sum of their log-probabilities.
    A blank needs a duration of at least 1, and a path ends with a blank that lands exactly on T.

    Args:
        logits: As for `rnnt_loss`. The last `len(durations)` columns have their own softmax.
        durations: Up to 32 different numbers of frames, such as `[0, 1, 2, 3, 4]`.
        blank: The blank token. A negative one counts from the last token.
        sigma: Is subtracted from every arc's score.
        omega: The chance, by Python's `random`, that this call is the plain loss of the tokens,
            with no `sigma` and a zero gradient for the durations.

    The others are those of `rnnt_loss`. `fastemit_lambda` and `clamp` touch only the tokens.
    """
    if durations is None:
        raise TypeError("durations must be a sequence of integers, not None")
    options = check_options(
        blank,
        clamp=clamp,
        allow_blank_label=allow_blank_label,
        zero_infinity=zero_infinity,
        validate=validate,
        fastemit_lambda=fastemit_lambda,
        durations=durations,
        sigma=sigma,
        ignore_durations=draws_plain_loss(omega),
    )
    integers = (targets, logit_lengths, target_lengths)
    return loss_of_logits(logits, integers, None, options, reduction, inplace)


def multiblank_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    big_blank_durations: Iterable[int],
    blank: int,
    sigma: float = 0.0,
    reduction: str | None = "mean",
    fastemit_lambda: float = 0.0,
    clamp: float = -1,
    inplace: bool = False,
    zero_infinity: bool = False,
    validate: bool = True,
    allow_blank_label: bool = False,
) -> Tensor:
    """The multi-blank transducer loss, in which big blanks take several frames.

    A path ends with a blank of any size that lands exactly on T.

    Args:
        big_blank_durations: Up to 32 different numbers of frames, such as `[2, 4, 8]`. Big blank
            i is column `blank - 1 - i`.
        blank: The blank of one frame. A negative one counts from the end.
        sigma: Is subtracted from every arc's score.

    The others are those of `rnnt_loss`.
    """
    if big_blank_durations is None:
        raise TypeError("big_blank_durations must be a sequence of integers, not None")
    options = check_options(
        blank,
        clamp=clamp,
        allow_blank_label=allow_blank_label,
        zero_infinity=zero_infinity,
        validate=validate,
        fastemit_lambda=fastemit_lambda,
        big_blank_durations=big_blank_durations,
        sigma=sigma,
    )
    integers = (targets, logit_lengths, target_lengths)
    return loss_of_logits(logits, integers, None, options, reduction, inplace)
