"""Makes a Python function that calls our C++ into an operator of `torch.ops.transduct`.

`_rnnt_ops.py` and `_joint_ops.py` define the operators. A call of an `Operator` goes one of three
ways, which share one forward function and one `Derivative`:

1. An eager call on ordinary tensors skips PyTorch's dispatcher, which would cost more than a small
   batch does. `_Direct` puts the call into the autograd graph.
2. A call that is compiled, exported or otherwise intercepted goes through the registered operator.
3. A call under `torch.func` goes through `_Transformed`, since those transforms can't use a
   derivative that is registered with `torch.library`.

A differentiable operator returns the `[B]` costs and a *workspace*, an opaque byte tensor that
carries forward's results to backward. *Upstream* is the gradient of the costs.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from transduct._loss.keywords import DEFAULTS, Options
from transduct._torch_internals import are_transforms_active, avoid_faulty_guards, nonstrict_trace
from transduct.torch._schema import TENSOR_ARGUMENTS, Schema, tensors_among, with_numbers
from transduct.torch._tensors import are_plain, refuse_forward_mode, refuse_second_derivative

_library = torch.library.Library("transduct", "FRAGMENT")
_operators: dict[str, "Operator"] = {}  # By name, since `nonstrict_trace` can't pass an `Operator`.


@dataclass(frozen=True)
class Derivative:
    """The backward pass of an operator that returns the costs and a workspace."""

    inputs: Sequence[str]  # The names of the arguments that have a gradient.
    # `keep(**arguments)` returns what backward needs in two dicts: the tensors, and other values.
    keep: Callable[..., tuple[dict[str, Tensor | None], dict[str, Any]]]
    # `apply(options, wanted, workspace=, upstream=, **kept)` gives the `wanted` inputs' gradients.
    apply: Callable[..., Mapping[str, Tensor]]

    def save(self, ctx: Any, options: Options, named: Mapping[str, Any], **tensors: Tensor) -> None:
        """Store in `ctx` what backward needs. `tensors` are the workspace and tensor options."""
        saved, ctx.others = self.keep(**named)
        saved.update(tensors)
        ctx.save_for_backward(*saved.values())
        ctx.tensor_names, ctx.options = tuple(saved), options
        ctx.set_materialize_grads(False)  # Autograd would fill a gradient for the workspace.

    def gradients(
        self, ctx: Any, upstream: Tensor | None, wanted: Collection[str]
    ) -> Mapping[str, Tensor]:
        """The gradients of the `wanted` inputs, by name."""
        if upstream is None:  # No gradient has reached the costs.
            return {}
        saved, options = dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True)), ctx.options
        for name in TENSOR_ARGUMENTS.keys() & saved.keys():
            options = {**options, name: saved.pop(name)}
        return self.apply(options, wanted, upstream=upstream, **saved, **ctx.others)


class Operator:
    """Registers `torch.ops.transduct.<name>`, and is the way to call that operator.

    `run(options, **arguments)` computes the results. `trace` takes the same arguments, and returns
    uninitialised results of the right shapes. `results` is the return type in PyTorch's schema
    language. `may_wait` says that `run` may synchronise with the GPU, which keeps the operator out
    of the CUDA graphs of `torch.compile`. Differentiating an operator without a `derivative` raises
    the error for a second derivative.
    """

    def __init__(
        self,
        name: str,
        schema: Schema,
        results: str,
        run: Callable[..., Any],
        trace: Callable[..., Any],
        derivative: Derivative | None = None,
        *,
        may_wait: bool = False,
    ) -> None:
        _operators[name] = self
        self.name = name
        self.schema, self.derivative, self.run, self._trace = schema, derivative, run, trace
        unsafe = [torch.Tag.cudagraph_unsafe] if may_wait else []
        _library.define(
            f"{name}({schema.text}) -> {results}", tags=(torch.Tag.pt2_compliant_tag, *unsafe)
        )
        self.registered = registered = getattr(torch.ops.transduct, name).default
        _library.impl(name, self._run_positional, "CompositeExplicitAutograd")
        torch.library.register_fake(registered, self._trace_positional, lib=_library)
        torch.library.register_vmap(registered, self.run_each, lib=_library)
        torch.library.register_autograd(
            registered, self.differentiate, setup_context=self.save, lib=_library
        )

    def __call__(self, options: Options, **named: Any) -> Any:
        """Run the operator. `named` are the schema's arguments, other than the options."""
        scheduled = tensors_among(options)
        if are_plain(*named.values(), *scheduled.values()):
            if scheduled:
                options = with_numbers(options)
            if not torch.is_grad_enabled():
                return self.run(options, **named)
            if self.derivative is not None:
                inputs = [named[name] for name in self.derivative.inputs]
                return _apply_direct(self, options, named, *inputs)
        return self._dispatch(*self.schema.flatten(named, options))

    def _dispatch(self, *arguments: Any) -> Any:
        if not are_transforms_active():
            return self.registered(*arguments)
        # Dynamo can't trace `_Transformed`, so it is left to the compiler's next stage.
        if torch.compiler.is_dynamo_compiling():
            pairs = zip(self.schema.names, arguments, strict=True)
            # `nonstrict_trace` can't pass on a None.
            given = {name: x for name, x in pairs if x is not None}
            return nonstrict_trace(_transformed)(self.name, given)
        return _Transformed.apply(self, *arguments)

    def _run_positional(self, *arguments: Any) -> Any:
        named, options = self.schema.unflatten(arguments)
        return self.run(with_numbers(options), **named)

    def _trace_positional(self, *arguments: Any) -> Any:
        avoid_faulty_guards()
        named, options = self.schema.unflatten(arguments)
        # These options may be tensors, which have no values here. They change no shape.
        unknown = {name: DEFAULTS[name] for name in TENSOR_ARGUMENTS}
        return self._trace({**options, **unknown}, **named)

    def run_each(self, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        """The rule for `vmap`: one call for each member of its batch."""
        if info.batch_size == 0:
            raise ValueError("the transducer loss can't be under a vmap over no members")
        results = [
            self._dispatch(
                *(
                    x.select(axis, i) if isinstance(axis, int) else x
                    for x, axis in zip(arguments, axes, strict=True)
                )
            )
            for i in range(info.batch_size)
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(map(_stack_aligned, zip(*results, strict=True))), (0,) * len(results[0])

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        """Keep what `differentiate` needs."""
        if self.derivative is not None:
            named, options = self.schema.unflatten(inputs)
            self.derivative.save(ctx, options, named, workspace=output[1], **tensors_among(options))

    def differentiate(
        self, ctx: Any, upstream: Tensor | None, *_: Any, skipped: int = 0
    ) -> tuple[Tensor | None, ...]:
        """A gradient or None for each input of `ctx`. The first `skipped` are not the schema's."""
        if self.derivative is None:
            refuse_second_derivative()
        needs = dict(zip(self.schema.names, ctx.needs_input_grad[skipped:], strict=False))
        wanted = [name for name in self.derivative.inputs if needs[name]]
        return *[None] * skipped, *map(self.derivative.gradients(ctx, upstream, wanted).get, needs)


def _transformed(name: str, given: Mapping[str, Any]) -> Any:
    operator = _operators[name]
    arguments = map(given.get, operator.schema.names)
    return _Transformed.apply(operator, *arguments)


def _stack_aligned(members: Sequence[Tensor]) -> Tensor:
    """`torch.stack`, which pads workspaces (the only uint8 results) so that each is aligned."""
    if members[0].dtype != torch.uint8:
        return torch.stack(list(members))
    size, alignment = members[0].shape[-1], 16
    padded = [torch.nn.functional.pad(member, (0, -size % alignment)) for member in members]
    return torch.stack(padded)


class _Direct(torch.autograd.Function):
    """An operator in the autograd graph, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, operator: Any, options: Options, named: dict[str, Any], *_: Any) -> Any:
        # `*_` repeats the differentiable inputs, which autograd can't see inside `named`.
        costs, workspace = operator.run(options, **named)
        ctx.derivative = operator.derivative
        ctx.derivative.save(ctx, options, named, workspace=workspace)
        return costs, workspace

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        names = ctx.derivative.inputs
        needs = ctx.needs_input_grad[-len(names) :]
        wanted = [name for name, needed in zip(names, needs, strict=True) if needed]
        gradients = ctx.derivative.gradients(ctx, upstream[0], wanted)
        return None, None, None, *map(gradients.get, names)


# `_Direct.apply` without its Python wrapper, which takes time and serves only `torch.func`.
_apply_direct: Callable[..., Any] = super(torch.autograd.Function, _Direct).apply


class _Transformed(torch.autograd.Function):
    """An operator under `torch.func`, which can't use the derivative that is registered for it."""

    @staticmethod
    def forward(operator: Operator, *arguments: Any) -> Any:
        return operator.registered(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.operator, *arguments = inputs
        ctx.operator.save(ctx, arguments, output)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        return ctx.operator.differentiate(ctx, *upstream, skipped=1)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse_forward_mode()

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], *inputs: Any) -> Any:
        operator, *arguments = inputs
        return operator.run_each(info, axes[1:], *arguments)
