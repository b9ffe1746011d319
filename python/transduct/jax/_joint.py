"""The fused loss for JAX: its phases, as `_operation.py` runs them, and the public function."""

from functools import partial
from typing import TYPE_CHECKING, Literal

import jax
from jax.typing import ArrayLike

from transduct._arrays.frameworks import Framework
from transduct._loss.joint import INPUT_NAMES, JointRun
from transduct._loss.keywords import Keywords, Options
from transduct._loss.options import FusedLossOptions
from transduct.jax._arguments import as_arrays, as_integers, draw, split_options
from transduct.jax._buffers import HOST, Shapes
from transduct.jax._operation import Loss, Named, Needs, costs_of, integers_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

_KEYWORDS = Keywords("joint_rnnt_loss", FusedLossOptions)


def _joint_run(framework: Framework, options: Options, inputs: Named) -> JointRun:
    floats = {name: inputs.get(name) for name in INPUT_NAMES}
    return JointRun(framework, floats, integers_of(framework, inputs), options)


def _plan(device: Shapes, options: Options, inputs: Named) -> Needs:
    run = _joint_run(device, options, inputs)
    costs, workspace = run.forward_outputs()
    # XLA provides the scratch only on a GPU. On the CPU each run takes it from our own pool, since
    # its size depends on the number of threads, which may change after tracing.
    scratch_size = 0 if device.cuda_index == HOST else run.scratch_size
    return Needs(costs.dtype.name, workspace.nbytes, scratch_size)


def _forward(
    phase: Literal["run", "forward"],
    framework: Framework,
    options: Options,
    inputs: Named,
    outputs: Named,
) -> None:
    """Compute the costs, by "forward" if backward will follow, and otherwise by "run"."""
    _joint_run(framework, options, inputs).call(
        phase, outputs["workspace"], loss=outputs["costs"], seed_offset=inputs.get("seed")
    )


def _backward(framework: Framework, options: Options, inputs: Named, outputs: Named) -> None:
    _joint_run(framework, options, inputs).call(
        "backward", inputs["workspace"], gradients=outputs, upstream=inputs["upstream"]
    )


_LOSS = Loss(
    INPUT_NAMES,
    _plan,
    evaluate=partial(_forward, "run"),
    forward=partial(_forward, "forward"),
    backward=_backward,
)


@_KEYWORDS.documented
def joint_rnnt_loss(
    encoder_out: ArrayLike,
    predictor_out: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    targets: ArrayLike,
    logit_lengths: ArrayLike,
    target_lengths: ArrayLike,
    *,
    blank: int,
    windows: ArrayLike | None = None,
    omega: float = 0.0,
    key: jax.Array | None = None,
    **options: "Unpack[FusedLossOptions]",
) -> jax.Array:
    """The loss of `linear(dropout(activation(encoder_out[b, t] + predictor_out[b, u])))`.

    Neither the activations nor the logits ever exist beyond a tile. Products run in the widest of
    the four float inputs' dtypes.

    Args:
        encoder_out: `[B, T, H]`.
        predictor_out: `[B, U+1, H]`.
        weight: `[V, H]`, of the output layer: the transpose of a Flax kernel.
        bias: `[V]`, or None.
        omega: With `durations`, as for `tdt_loss`.
        key: The PRNG key of dropout's mask and of `omega`. It is required if `dropout` is above 0
            or `omega` is between 0 and 1.

    The other arguments are those of `rnnt_loss`.

    Returns:
        The `[B]` costs, in float32, or float64 if an input is.
    """
    checked, scalars = split_options(_KEYWORDS, options, blank)
    checked, drawn = draw(checked, omega, key)
    floats = as_arrays(
        encoder_out=encoder_out, predictor_out=predictor_out, weight=weight, bias=bias
    )
    integers = as_integers(targets, logit_lengths, target_lengths, windows)
    return costs_of(_KEYWORDS.name, _LOSS, checked, floats | integers | scalars | drawn)
