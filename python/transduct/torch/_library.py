"""The operators of `torch.ops.transduct`: how one is registered, called and differentiated."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from transduct._loss.keywords import Options
from transduct.torch._schema import Schema
from transduct.torch._tensors import are_plain

_library = torch.library.Library("transduct", "FRAGMENT")


@dataclass(frozen=True)
class Derivative:
    """Of an operator that returns the costs and a workspace. Arguments go by name.

    `keep(**arguments)` chooses what backward needs of them. `apply(options, wanted, workspace=,
    upstream=, **kept)` returns the gradients of the arguments that `wanted` names.
    """

    keep: Callable[..., Mapping[str, Any]]
    apply: Callable[..., Mapping[str, Tensor]]


class Operator:
    """An operator whose `run`, and `trace` for shapes alone, take `(options, **arguments)`."""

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
        self.schema, self.derivative = schema, derivative
        self._run, self._trace = run, trace
        unsafe = [torch.Tag.cudagraph_unsafe] if may_wait else []
        _library.define(
            f"{name}({schema.text}) -> {results}", tags=(torch.Tag.pt2_compliant_tag, *unsafe)
        )
        self._registered = getattr(torch.ops.transduct, name).default
        _library.impl(name, self.run, "CompositeExplicitAutograd")
        torch.library.register_fake(self._registered, self.trace, lib=_library)
        torch.library.register_autograd(
            self._registered, self.differentiate, setup_context=self.save, lib=_library
        )

    def __call__(self, options: Options, **own: Any) -> Any:
        """On plain tensors this skips the dispatcher, which costs more than a small batch does."""
        arguments = self.schema.flatten(own, options)
        if not are_plain(*(x for x in arguments if isinstance(x, Tensor))):
            return self._registered(*arguments)
        if not torch.is_grad_enabled():
            return self.run(*arguments)
        return _Direct.apply(self, *arguments)  # type: ignore[no-untyped-call]

    def run(self, *arguments: Any) -> Any:
        """The results, outside any autograd graph."""
        own, options = self.schema.unflatten(arguments)
        return self._run(options, **own)

    def trace(self, *arguments: Any) -> Any:
        """Empty tensors like the results."""
        own, options = self.schema.unflatten(arguments)
        return self._trace(options, **own)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        """Keep what `differentiate` needs."""
        if self.derivative is None:
            return
        own, ctx.options = self.schema.unflatten(inputs)
        _costs, workspace = output
        kept = {**self.derivative.keep(**own), "workspace": workspace}
        tensors = {name: x for name, x in kept.items() if isinstance(x, Tensor)}
        ctx.save_for_backward(*tensors.values())
        ctx.tensor_names = list(tensors)
        ctx.others = {name: x for name, x in kept.items() if name not in tensors}
        ctx.set_materialize_grads(False)  # Or autograd would zero a second workspace.

    def differentiate(
        self, ctx: Any, upstream: Tensor | None, *_: Any, skipped: int = 0
    ) -> tuple[Tensor | None, ...]:
        """A gradient or None for each of `ctx`'s inputs, of which `skipped` precede our own."""
        if self.derivative is None:
            raise RuntimeError("the transducer loss has no second derivative")
        needs = dict(zip(self.schema.names, ctx.needs_input_grad[skipped:], strict=False))
        gradients: Mapping[str, Tensor] = {}
        if upstream is not None:
            kept = {**dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True)), **ctx.others}
            wanted = [name for name, needed in needs.items() if needed is True]
            gradients = self.derivative.apply(ctx.options, wanted, upstream=upstream, **kept)
        return *[None] * skipped, *map(gradients.get, needs)


class _Direct(torch.autograd.Function):
    """An operator in the autograd graph, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, *arguments: Any) -> Any:
        output = operator.run(*arguments)
        ctx.operator = operator
        operator.save(ctx, arguments, output)
        return output

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        return ctx.operator.differentiate(ctx, *upstream, skipped=1)
