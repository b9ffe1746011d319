"""Makes a C++ loss a differentiable JAX operation.

Forward and backward are each a `buffer_callback`: XLA calls back into Python with its input and
output buffers, and C++ works in them directly. `jax.custom_vjp` joins the two. Forward also outputs
a *workspace*, opaque bytes from which backward reads the lattices, and backward also gets
*upstream*, the gradient of the costs. `_rnnt.py` and `_joint.py` each define a `Loss` for this.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from transduct import _core
from transduct._arrays.frameworks import Framework
from transduct._loss.keywords import OPTIONS, Options
from transduct.jax._arguments import Arrays
from transduct.jax._buffers import Region, buffers_of, possible_devices
from transduct.jax._sharding import as_varying, inside_shard_map, varying_axes

Named = Mapping[str, Any]
# `phase(framework, options, inputs, outputs)`
Phase = Callable[[Framework, Options, Named, Named], None]

_ALIGNMENT = 64  # Bytes. Under `vmap` workspaces lie side by side, and each must be aligned.


class Needs(NamedTuple):
    """The outputs that XLA must allocate for a call. Sizes are in bytes."""

    loss_dtype: str
    workspace_size: int
    scratch_size: int = 0  # Temporary memory, which XLA provides only on a GPU.


@dataclass(frozen=True)
class Loss:
    """One kind of loss. Its functions get arrays by the names of the public arguments."""

    differentiable: tuple[str, ...]
    plan: Callable[[Any, Options, Named], Needs]  # Raises for bad shapes and options.
    evaluate: Phase  # Runs when no gradient is wanted. Writes `costs`, and may use `workspace`.
    forward: Phase  # Writes `costs` and `workspace`.
    backward: Phase  # Reads `workspace` and `upstream`. Writes gradients by their inputs' names.


def integers_of(framework: Framework, arrays: Named) -> _core.IntegerViews:
    """The integers among a call's arrays."""
    return framework.integer_views(
        arrays["targets"], arrays["logit_lengths"], arrays["target_lengths"], arrays.get("windows")
    )


def costs_of(name: str, loss: Loss, options: Options, arrays: Arrays) -> jax.Array:
    """The `[B]` costs of the public function `name`.

    An entry of `arrays` that has an option's name overrides that option at run time.
    """
    hashable = tuple((k, tuple(v) if isinstance(v, list) else v) for k, v in options.items())
    costs: jax.Array = _costs(name, loss, hashable, arrays)
    return costs


# Under `jit`, so that calls outside of one are not compiled again each time.
@partial(jax.jit, static_argnums=(0, 1, 2))
def _costs(name: str, loss: Loss, items: tuple[tuple[str, Any], ...], arrays: Arrays) -> jax.Array:
    options = dict(items)
    # The buffers must suit every device, and either result of a draw for `omega`.
    choices = (False, True) if "ignore_durations" in arrays else (options["ignore_durations"],)
    needs = [
        loss.plan(device, {**options, "ignore_durations": choice}, arrays)
        for device in possible_devices()
        for choice in choices
    ]
    forward_outputs = {
        "costs": jax.ShapeDtypeStruct(arrays["logit_lengths"].shape, needs[0].loss_dtype),
        "workspace": _bytes(max(need.workspace_size for need in needs)),
    }
    launch = partial(_launch, name, options, _bytes(max(need.scratch_size for need in needs)))
    evaluate, forward_phase = loss.evaluate, loss.forward
    if inside_shard_map():
        evaluate, forward_phase = _logging_errors(evaluate), _logging_errors(forward_phase)

    @jax.custom_vjp
    def costs(inputs: Arrays) -> jax.Array:
        return launch(evaluate, inputs, forward_outputs)["costs"]

    def forward(primals: Named) -> tuple[jax.Array, tuple[Arrays, dict[str, None]]]:
        for key, primal in primals.items():  # A `perturbed` input is being differentiated.
            if primal.perturbed and key in OPTIONS:
                raise TypeError(f"{name} has no derivative by {key}; use jax.lax.stop_gradient")
        inputs = {key: primal.value for key, primal in primals.items()}
        made = launch(forward_phase, inputs, forward_outputs)
        # `wanted` is a dict because JAX keeps its keys static. A list's items would become arrays.
        wanted = {
            key: None for key in loss.differentiable if key in inputs and primals[key].perturbed
        }
        return made["costs"], ({**inputs, "workspace": made["workspace"]}, wanted)

    def backward(saved: tuple[Arrays, dict[str, None]], upstream: Any) -> tuple[Named]:
        inputs, wanted = saved
        gradients = {key: None for key in inputs if key != "workspace"}
        if isinstance(upstream, jax.custom_derivatives.SymbolicZero):
            return (gradients,)
        shapes = {key: jax.ShapeDtypeStruct(inputs[key].shape, inputs[key].dtype) for key in wanted}
        return ({**gradients, **launch(loss.backward, {**inputs, "upstream": upstream}, shapes)},)

    costs.defvjp(forward, backward, symbolic_zeros=True)
    axes = varying_axes(arrays.values())
    return costs({key: as_varying(array, axes) for key, array in arrays.items()})


def _logging_errors(phase: Phase) -> Phase:
    """`phase`, changed so that a bad length or label is logged and costs NaN.

    If one device raised, the others would wait for it at their next collective, until XLA ended the
    process.
    """

    def logging_phase(
        framework: Framework, options: Options, inputs: Named, outputs: Named
    ) -> None:
        try:
            phase(framework, options, inputs, outputs)
        except ValueError as error:
            phase(framework, {**options, "validate": False}, inputs, outputs)
            logging.getLogger("transduct.jax").error("A cost in shard_map is NaN: %s", error)

    return logging_phase


def _bytes(size: int) -> jax.ShapeDtypeStruct:
    """Room for `size` bytes, rounded up to the alignment and never empty."""
    return jax.ShapeDtypeStruct((size + _ALIGNMENT - size % _ALIGNMENT,), np.uint8)


def _launch(
    name: str, options: Options, scratch: Any, phase: Phase, inputs: Arrays, outputs: Named
) -> Arrays:
    """Put one phase into the traced program. `outputs` gives the shapes of what it returns."""
    callback = buffer_callback(
        partial(_run, phase, options), (outputs, scratch), vmap_method="expand_dims"
    )

    # The rule exists only to give a clear error when a phase is itself differentiated.
    @jax.custom_jvp
    def launched(given: Arrays) -> Arrays:
        made, _ = callback(given)
        axes = varying_axes(given.values())
        return {key: as_varying(array, axes) for key, array in made.items()}

    @launched.defjvp
    def refuse(*_: Any) -> NoReturn:
        raise TypeError(f"{name} has no second derivative")

    return launched(inputs)


def _run(phase: Phase, options: Options, context: Any, results: Any, given: Named) -> None:
    """XLA calls this. Each `vmap` has put a leading axis on every buffer, which we loop over."""
    written, scratch = results
    buffers = buffers_of(context, scratch)
    inputs = {key: buffers.region(buffer) for key, buffer in given.items()}
    outputs = {key: buffers.region(buffer) for key, buffer in written.items()}
    for output in outputs.values():
        buffers.prepare_output(output)
    for index in np.ndindex(*scratch.shape[:-1]):
        read = _parts(inputs, index)
        traced = {
            key: np.frombuffer(buffers.read(region), region.dtype).item()
            for key, region in read.items()
            if key in OPTIONS
        }
        # Each value takes the type of the option that it overrides: float or bool.
        typed = {key: type(options[key])(value) for key, value in traced.items()}
        phase(buffers, {**options, **typed}, read, _parts(outputs, index))


def _parts(regions: Mapping[str, Region], index: tuple[int, ...]) -> dict[str, Region]:
    return {key: region.at(index) for key, region in regions.items()}
