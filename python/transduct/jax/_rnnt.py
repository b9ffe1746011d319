"""The losses of logits that the caller has made."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
from jax.typing import ArrayLike

from transduct import _core
from transduct._arrays.frameworks import Framework
from transduct._loss.keywords import Keywords, Options
from transduct._loss.options import DurationOptions, PlainLossOptions
from transduct._loss.rnnt import real_dtype
from transduct.jax._arguments import as_arrays, as_integers, draw, split_options
from transduct.jax._operation import Loss, Named, Needs, costs_of, integers_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

_RNNT = Keywords("rnnt_loss", PlainLossOptions)
_TDT = Keywords("tdt_loss", DurationOptions)


def _call(
    framework: Framework, options: Options, inputs: Named, gradient: Any = None
) -> _core.RnntCall:
    return _core.RnntCall(
        framework.view(inputs["logits"], "logits"),
        integers_of(framework, inputs),
        options,
        framework.execution(),
        gradient=framework.optional_view(gradient, "gradient"),
    )


def _plan(framework: Framework, options: Options, inputs: Named) -> Needs:
    size = _call(framework, options, inputs).workspace_size
    return Needs(real_dtype(framework.view(inputs["logits"], "logits")), size)


def _forward(framework: Framework, options: Options, inputs: Named, outputs: Named) -> None:
    _call(framework, options, inputs).forward(
        framework.view(outputs["workspace"], "workspace"),
        loss=framework.view(outputs["costs"], "loss"),
    )


def _backward(framework: Framework, options: Options, inputs: Named, outputs: Named) -> None:
    _call(framework, options, inputs, outputs["logits"]).backward(
        framework.view(inputs["workspace"], "workspace"),
        upstream=framework.view(inputs["upstream"], "upstream"),
    )


_LOSS = Loss(("logits",), _plan, evaluate=_forward, forward=_forward, backward=_backward)


@_RNNT.documented
def rnnt_loss(
    logits: ArrayLike,
    targets: ArrayLike,
    logit_lengths: ArrayLike,
    target_lengths: ArrayLike,
    *,
    blank: int,
    windows: ArrayLike | None = None,
    **options: "Unpack[PlainLossOptions]",
) -> jax.Array:
    """The transducer loss of each utterance.

    `delay_penalty` and `fastemit_lambda` may be traced scalars. The other options are static.

    Args:
        logits: Padded `[B, T, U+1, V]` or packed `[sum of T_b * (U_b+1), V]`, in float32, float16,
            bfloat16 or float64. Padding is never read, and gets a zero gradient.
        targets: `[B, U]` labels. This and the lengths are int32 or int64.
        logit_lengths: `[B]` frames.
        target_lengths: `[B]` labels.
        blank: The blank symbol. A negative one counts from the end.
        windows: `[B, U, 2]` integers: the first and the last frame at which each label may be
            emitted.

    Returns:
        The `[B]` costs, in float32, or float64 for float64 logits.

    Raises:
        ValueError, TypeError: While tracing, for a bad shape, dtype or option.
        jax.errors.JaxRuntimeError: While running, for a bad length or label. Inside `shard_map`
            that is logged instead, and the utterance costs NaN.
    """
    checked, scalars = split_options(_RNNT, options, blank)
    arrays = as_arrays(logits=logits) | as_integers(targets, logit_lengths, target_lengths, windows)
    return costs_of(_RNNT.name, _LOSS, checked, arrays | scalars)


@_TDT.documented
def tdt_loss(
    logits: ArrayLike,
    targets: ArrayLike,
    logit_lengths: ArrayLike,
    target_lengths: ArrayLike,
    *,
    durations: Iterable[int],
    blank: int,
    omega: float = 0.0,
    key: jax.Array | None = None,
    **options: "Unpack[DurationOptions]",
) -> jax.Array:
    """The token-and-duration transducer (TDT) loss of each utterance.

    Args:
        logits: As for `rnnt_loss`. The last `len(durations)` columns have their own softmax.
        durations: Up to 32 different numbers of frames, such as `[0, 1, 2, 3, 4]`.
        blank: The blank token. A negative one counts from the last token.
        omega: The chance that this call is the plain loss of the tokens, with no `sigma` and a
            zero gradient for the durations.
        key: The PRNG key that decides that chance.

    The others, and the result, are those of `rnnt_loss`. `sigma` may be a traced scalar too.
    """
    if durations is None:
        raise TypeError("durations must be a sequence of integers, not None")
    checked, scalars = split_options(_TDT, options, blank, durations=durations)
    checked, drawn = draw(checked, omega, key)
    arrays = as_arrays(logits=logits) | as_integers(targets, logit_lengths, target_lengths, None)
    return costs_of(_TDT.name, _LOSS, checked, arrays | scalars | drawn)
