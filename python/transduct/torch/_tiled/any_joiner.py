"""The transducer loss of any joiner, whose logits exist only a tile at a time.

This file checks the arguments. `any_joiner_forward.py` describes the method.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from transduct._loss.options import TiledLossOptions
from transduct.torch._durations import draws_plain_loss
from transduct.torch._keywords import TorchKeywords
from transduct.torch._reduction import check_reduction, reduce
from transduct.torch._tensors import check_tensors
from transduct.torch._tiled.any_joiner_forward import any_joiner_costs

if TYPE_CHECKING:
    from typing_extensions import Unpack

_KEYWORDS = TorchKeywords("tiled_rnnt_loss", TiledLossOptions)


def _check_sides(encoder_out: Tensor, predictor_out: Tensor) -> None:
    """Check what the joiner's first call needs. C++ checks the rest, once that call has shown V."""
    for name, side, form in (
        ("encoder_out", encoder_out, "[B, T, He]"),
        ("predictor_out", predictor_out, "[B, U+1, Hp]"),
    ):
        if not side.is_floating_point():
            raise TypeError(f"{name} is {side.dtype}, but must be floating-point")
        if side.dim() != 3:
            raise ValueError(f"{name} has shape {list(side.shape)}, but must be {form}")
    if len(predictor_out) != len(encoder_out):
        raise ValueError(
            f"predictor_out has {len(predictor_out)} utterances, but encoder_out has "
            f"{len(encoder_out)}"
        )
    if predictor_out.device != encoder_out.device:
        raise ValueError(
            f"predictor_out is on {predictor_out.device}, but encoder_out is on "
            f"{encoder_out.device}"
        )
    if encoder_out.is_meta:
        raise ValueError("encoder_out is on the meta device, but tiled_rnnt_loss needs values")


@_KEYWORDS.documented
def tiled_rnnt_loss(
    joiner: Callable[[Tensor, Tensor], Tensor],
    encoder_out: Tensor,
    predictor_out: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    blank: int,
    reduction: str | None = "mean",
    windows: Tensor | None = None,
    omega: float = 0.0,
    **options: "Unpack[TiledLossOptions]",
) -> Tensor:
    """The loss of the logits `joiner(encoder_out[b, t], predictor_out[b, u])`, on any device.

    The joiner is called on every cell, a tile at a time, and twice more on the cells that
    `tolerance` keeps. Two calls on 16 rows come first, to learn V and to test the joiner. All the
    tiles of a loss have one size, the last being filled with copies of a cell, and none holds
    padding. Every call runs under the autocast of forward. A `parametrize.cached()` block must
    include backward.

    Gradients reach every tensor that the joiner uses, also through a closure, and 16-bit ones are
    added in float32. A module's hooks run at every call, and a parameter's hooks once. An utterance
    whose loss is NaN makes the joiner's gradients NaN.

    `scratch_limit` bounds four copies of a tile's two inputs and logits, so lower it if the
    joiner's hidden layers are much wider than those. On the CPU, the loss calls glibc's
    `malloc_trim` whenever its tiles have left 16 MiB of freed memory in the process.

    Args:
        joiner: A function or module from `[N, He]` and `[N, Hp]` rows to `[N, V]` logits. A row of
            logits must depend only on its own two rows, and be the same at every call.
        encoder_out: `[B, T, He]`. Its padding, like the next one's, is never used.
        predictor_out: `[B, U+1, Hp]`.
        blank: The blank symbol. A negative one counts from the end.
        omega: With `durations`, as for `tdt_loss`.

    The other arguments are those of `rnnt_loss`.

    Returns:
        The loss, in float32, or float64 if the logits are.

    Raises:
        ValueError, TypeError: For bad input.
        RuntimeError: For a joiner that is not repeatable, or that communicates with other ranks.
    """
    if not callable(joiner):
        raise TypeError(f"joiner must be a function or a module, not {type(joiner).__name__}")
    check_reduction(reduction)
    is_plain = draws_plain_loss(omega, options.get("durations"))
    checked = _KEYWORDS.check(options, blank, ignore_durations=is_plain)
    sides = {"encoder_out": encoder_out, "predictor_out": predictor_out}
    integers = {
        "targets": targets,
        "logit_lengths": logit_lengths,
        "target_lengths": target_lengths,
    }
    check_tensors({**sides, **integers}, {"windows": windows})
    _check_sides(encoder_out, predictor_out)
    costs = any_joiner_costs(
        joiner, encoder_out, predictor_out, {**integers, "windows": windows}, checked
    )
    return reduce(costs, target_lengths, reduction)
