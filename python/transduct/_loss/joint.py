"""The fused joiner's loss and gradients, for any framework's arrays."""

import secrets
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from transduct import _core
from transduct._arrays.frameworks import Framework, IntegerViews, framework_of
from transduct._loss.options import Joiner, Options, check_joiner, check_options
from transduct._runtime.arguments import integer

Array = TypeVar("Array")

INPUT_NAMES = ("encoder_out", "predictor_out", "weight", "bias")


class JointRun:
    """A plan for the four float inputs, whose bias may be None, and the scratch to run it in."""

    def __init__(
        self,
        framework: Framework,
        inputs: Sequence[Any],
        integers: IntegerViews,
        joiner: Joiner,
        options: Options,
    ) -> None:
        self._framework = framework
        self._integers = integers
        self._inputs = [
            None if name == "bias" and array is None else framework.view(array, name)
            for array, name in zip(inputs, INPUT_NAMES, strict=True)
        ]
        self._call = _core.JointCall(
            self._inputs, integers, joiner, options, framework.allows_tf32, framework.torch_threads
        )
        # Held here, since JAX's allocator must not get it back before the results are complete.
        self._scratch = framework.empty([self._call.scratch_size], "uint8")

    def forward_outputs(self) -> tuple[Any, Any]:
        """Memory for the loss and the workspace."""
        loss = self._framework.empty(self._integers[1].shape, self._call.loss_dtype)
        return loss, self._framework.empty([self._call.workspace_size], "uint8")

    def gradients(self, wanted: Sequence[bool]) -> list[Any]:
        """Memory for each input's gradient, or None."""
        return [
            self._framework.empty(view.shape, view.dtype) if view and needed else None
            for view, needed in zip(self._inputs, wanted, strict=True)
        ]

    def run(
        self,
        workspace: Any,
        *,
        loss: Any = None,
        gradients: Sequence[Any] | None = None,
        upstream: Any = None,
        seed: int = 0,
        seed_offset: Any = None,
    ) -> None:
        """Forward if there is a `loss`, and backward if there are `gradients`."""
        framework = self._framework
        view = framework.optional_view
        self._call.run(
            framework.view(workspace, "workspace"),
            framework.view(self._scratch, "scratch"),
            view(loss, "loss"),
            None if gradients is None else [view(array, "gradient") for array in gradients],
            view(upstream, "upstream"),
            seed,
            view(seed_offset, "seed"),
            framework.cuda_stream,
        )


def joint_rnnt_loss(
    encoder_out: Array,
    predictor_out: Any,
    weight: Any,
    bias: Any,
    targets: Any,
    logit_lengths: Any,
    target_lengths: Any,
    *,
    blank: int,
    activation: str = "tanh",
    negative_slope: float = 0.01,
    dropout: float = 0.0,
    seed: int | None = None,
    tolerance: float = 1e-6,
    clamp: float = -1,
    zero_infinity: bool = False,
    validate: bool = True,
    allow_blank_label: bool = False,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    topology: str = "regular",
    windows: Any = None,
    hat: bool = False,
    durations: Iterable[int] | None = None,
    sigma: float = 0.0,
    scratch_limit: int | None = None,
) -> tuple[Array, tuple[Array, Array, Array, Array | None]]:
    """The loss of each utterance under a one-layer joiner, and the gradients of their sum.

    Takes NumPy, PyTorch, CuPy or JAX arrays and answers as `encoder_out` is, outside any autograd
    graph. The arguments are those of `transduct.torch.joint_rnnt_loss`, but that products run in
    the widest input's dtype, and that `seed` chooses the dropout mask: by default a fresh one.

    Returns:
        The `[B]` loss, and the gradients of `encoder_out`, `predictor_out`, `weight` and `bias`,
        each in its input's dtype. The last is None if there is no bias.

    Raises:
        ValueError, TypeError: For bad input.
    """
    framework = framework_of(encoder_out, "encoder_out")
    joiner = check_joiner(activation, negative_slope, dropout, tolerance, scratch_limit)
    options = check_options(
        blank,
        clamp=clamp,
        allow_blank_label=allow_blank_label,
        zero_infinity=zero_infinity,
        validate=validate,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
        topology=topology,
        hat=hat,
        durations=durations,
        sigma=sigma,
    )
    key = secrets.randbits(64) if seed is None else integer(seed, "seed", 2**64 - 1) % 2**64
    integers = framework.integer_views(targets, logit_lengths, target_lengths, windows)
    call = JointRun(
        framework, (encoder_out, predictor_out, weight, bias), integers, joiner, options
    )
    loss, workspace = call.forward_outputs()
    gradients = call.gradients([True] * 4)
    call.run(workspace, loss=loss, gradients=gradients, seed=key)
    loss, of_encoder, of_predictor, of_weight, of_bias = framework.answer(loss, *gradients)
    return loss, (of_encoder, of_predictor, of_weight, of_bias)
