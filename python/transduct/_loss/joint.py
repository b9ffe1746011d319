"""Calls the C++ fused loss on any framework's arrays, without autograd.

`JointRun` serves the function here, and also the operators of `transduct.torch` and
`transduct.jax`. C++ allocates no arrays for a call, so the framework provides the results, the
*workspace* (bytes that carry forward's results to backward) and the *scratch* (temporary bytes).
"""

import secrets
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from transduct import _core
from transduct._arrays.choice import framework_of
from transduct._arrays.frameworks import Framework
from transduct._loss.keywords import Keywords, Options
from transduct._loss.options import FusedLossOptions
from transduct._runtime.arguments import integer

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array = TypeVar("Array")

INPUT_NAMES = ("encoder_out", "predictor_out", "weight", "bias")
INTEGER_NAMES = ("targets", "logit_lengths", "target_lengths", "windows")
_KEYWORDS = Keywords("joint_rnnt_loss", FusedLossOptions)


class JointRun:
    """A checked C++ plan for one batch, with its scratch. `inputs` has the keys `INPUT_NAMES`."""

    def __init__(
        self,
        framework: Framework,
        inputs: Mapping[str, Any],
        integers: _core.IntegerViews,
        options: Options,
    ) -> None:
        self._framework = framework
        self._integers = integers
        self._inputs = {
            name: framework.view(inputs[name], name)
            for name in INPUT_NAMES
            if name != "bias" or inputs[name] is not None
        }
        self._call = _core.JointCall(
            _core.JoinerViews(**self._inputs),
            integers,
            {**options, "allow_tf32": framework.allows_tf32},
            framework.execution(),
        )
        # Held here, since JAX's allocator must not get it back before the results are complete.
        self._scratch = framework.empty([self._call.scratch_size], "uint8")

    @property
    def scratch_size(self) -> int:
        """The bytes of scratch that this run took from the framework."""
        return self._call.scratch_size

    def forward_outputs(self) -> tuple[Any, Any]:
        """Allocate the loss and the workspace."""
        loss = self._framework.empty([self._integers.batch], self._call.loss_dtype)
        return loss, self._framework.empty([self._call.workspace_size], "uint8")

    def gradients(self, wanted: Collection[str]) -> dict[str, Any]:
        """Allocate the gradients of the `wanted` inputs. A bias that is None gets none."""
        return {
            name: self._framework.empty(view.shape, view.dtype)
            for name, view in self._inputs.items()
            if name in wanted
        }

    def call(
        self,
        phase: Literal["run", "forward", "backward"],
        workspace: Any,
        *,
        loss: Any = None,
        gradients: Mapping[str, Any] | None = None,
        upstream: Any = None,
        seed: int = 0,
        seed_offset: Any = None,
    ) -> None:
        """Call the method `phase` of C++'s `JointPlan`.

        "forward" fills the workspace for a later "backward". "run" computes the loss and any
        `gradients` in one call. `upstream` is `[B]`: the gradient of each utterance's loss, or None
        for ones. `seed_offset` is an array whose value is added to dropout's `seed`. It is read on
        the inputs' device, so that a captured graph can draw a new mask at each replay.
        """
        framework = self._framework
        written = {name: framework.view(x, "gradient") for name, x in (gradients or {}).items()}
        getattr(self._call, phase)(
            workspace=framework.view(workspace, "workspace"),
            scratch=framework.view(self._scratch, "scratch"),
            loss=framework.optional_view(loss, "loss"),
            gradients=_core.GradientViews(**written),
            upstream=framework.optional_view(upstream, "upstream"),
            seed=seed,
            seed_offset=framework.optional_view(seed_offset, "seed"),
        )

    def align(self, seed_offset: Any, **outputs: Any) -> Any:
        """Fill `outputs`, which are named as in C++'s `LatticeOutputs`, and return the loss.

        Here `seed_offset` alone is dropout's seed.
        """
        framework = self._framework
        loss, workspace = self.forward_outputs()
        self._call.align(
            framework.view(workspace, "workspace"),
            framework.view(self._scratch, "scratch"),
            framework.view(loss, "loss"),
            framework.optional_view(seed_offset, "seed"),
            joiner=None,  # The built-in joiner, not an `ExternalJoiner`.
            **{name: framework.view(x, name) for name, x in outputs.items()},
        )
        return loss

    def statistics(self) -> _core.JointStatistics:
        """Run forward, and return its counts of the work that the batch takes."""
        loss, workspace = self.forward_outputs()
        self.call("forward", workspace, loss=loss)
        return self._call.statistics(self._framework.view(workspace, "workspace"))


@_KEYWORDS.documented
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
    windows: Any = None,
    seed: int | None = None,
    **options: "Unpack[FusedLossOptions]",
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
    checked = _KEYWORDS.check(options, blank)
    key = secrets.randbits(64) if seed is None else integer(seed, "seed", 2**64 - 1) % 2**64
    inputs = dict(zip(INPUT_NAMES, (encoder_out, predictor_out, weight, bias), strict=True))
    integers = targets, logit_lengths, target_lengths, windows
    if framework.needs_torch_operators(encoder_out):
        from transduct._loss.tiled.joint import loss_and_gradients

        named = dict(zip(INTEGER_NAMES, integers, strict=True))
        loss, gradients = loss_and_gradients(checked, inputs, named, key)
    else:
        run = JointRun(framework, inputs, framework.integer_views(*integers), checked)
        loss, workspace = run.forward_outputs()
        gradients = run.gradients(INPUT_NAMES)
        run.call("run", workspace, loss=loss, gradients=gradients, seed=key)
    loss, of_encoder, of_predictor, of_weight, of_bias = framework.answer(
        loss, *map(gradients.get, INPUT_NAMES)
    )
    return loss, (of_encoder, of_predictor, of_weight, of_bias)
