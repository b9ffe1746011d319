"""Keeps `tiled_rnnt_loss` from deadlocking a distributed job.

Ranks have different batches, so they call the joiner different numbers of times. A collective
inside the joiner would therefore wait for ever. Three rules prevent that:

- An FSDP2 *unit* (a module given to `fully_shard`) gathers its parameters when the joiner's first
  call reaches it, and keeps them until the last call has ended.
- If the joiner is itself a DistributedDataParallel, the wrapper is called once, and the module
  inside it for all other calls.
- Any other communication in the joiner raises. Every rank makes the first call, whatever its batch,
  so all ranks raise together.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from transduct._torch_internals import (
    cast_floats,
    fsdp_units,
    function_of,
    hold_gathered,
    never_compiled,
    skipped_casts,
)
from transduct.torch._data_parallel import data_parallel_wrappers
from transduct.torch._tiled.any_joiner_graph import nodes_since

_DISTRIBUTED = "torch.distributed."
_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"the joiner {what}. Ranks call it different numbers of times, so they would wait for one "
        "another for ever. Wrap the whole model, and compute the loss inside its forward; parts "
        "of the joiner may be FSDP2 units if every call of the joiner calls them as modules"
    )


def without_data_parallel(joiner: Any) -> Any:
    """The module inside a joiner that is a DistributedDataParallel, or else the joiner."""
    for wrapper in data_parallel_wrappers():
        if joiner is wrapper or joiner == wrapper.forward:
            return wrapper.module
    return joiner


def with_mixed_precision(joiner: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The joiner, with any mixed-precision casts that FSDP2 skips while a unit stays gathered."""
    casts = {unit: dtypes for unit in fsdp_units() if any(dtypes := skipped_casts(unit))}

    def call(*rows: Tensor) -> Tensor:
        with contextlib.ExitStack() as hooks:
            for unit, (of_inputs, of_outputs) in casts.items():
                if of_inputs is not None:
                    before = partial(_cast_inputs, of_inputs)
                    hooks.enter_context(unit.register_forward_pre_hook(before, with_kwargs=True))
                if of_outputs is not None:
                    after = partial(_cast_outputs, of_outputs)
                    hooks.enter_context(unit.register_forward_hook(after))
            return joiner(*rows)

    return call if casts else joiner


def _cast_inputs(dtype: torch.dtype, _unit: nn.Module, *inputs: Any) -> Any:
    return cast_floats(dtype, inputs)


def _cast_outputs(dtype: torch.dtype, _unit: nn.Module, _inputs: Any, outputs: Any) -> Any:
    return cast_floats(dtype, outputs)


class _WithoutCollectives(TorchFunctionMode):
    """Refuses collectives and DTensors on this thread, unless `is_paused`."""

    is_paused = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not self.is_paused and not torch.compiler.is_compiling():
            operator = getattr(function, "default", function)
            home = getattr(function, "__module__", None) or ""
            if home.startswith(_DISTRIBUTED) or getattr(operator, "namespace", "") in _NAMESPACES:
                _refuse(f"communicates, by {function.__name__}")
            is_attribute = getattr(function, "__name__", "") == "__get__"
            if not is_attribute and any(hasattr(x, "placements") for x in args):
                _refuse("computes with a DTensor")
        return function(*args, **(kwargs or {}))


class CommunicationGuard:
    """A `with` block round all of forward's calls of a joiner, which holds FSDP2 units gathered.

    Set `output` to a tensor that depends on all the calls. Leaving the block releases the units,
    which put their backward hooks on `output`, so read that attribute again afterwards.
    """

    def __init__(self, joiner: Any) -> None:
        self.output: Tensor | None = None
        self._joiner = joiner
        self._is_distributed = distributed.is_available() and distributed.is_initialized()
        self._releases: dict[nn.Module, Callable[[Any], Any]] = {}
        self._units = fsdp_units()

    def __enter__(self) -> "CommunicationGuard":
        owner = getattr(self._joiner, "__self__", None)
        for unit in self._units:
            if unit is owner:  # The joiner is a method of the unit, so no hook would run.
                self._releases[unit] = hold_gathered(unit)
        return self

    def __exit__(self, *_: Any) -> None:
        for release in reversed(self._releases.values()):
            self.output = release(self.output)

    @contextlib.contextmanager
    def watching(self, *, is_first_call: bool) -> Iterator[None]:
        """Gather the units that the joiner's first call reaches, and refuse other communication."""
        if not self._is_distributed:
            yield
            return
        mode, thread = _WithoutCollectives(), threading.get_ident()

        def before(module: nn.Module, _arguments: Any) -> None:
            if threading.get_ident() != thread or module in self._releases:
                return
            if isinstance(module, DistributedDataParallel):
                _refuse("calls a DistributedDataParallel, without being that wrapper itself")
            if not is_first_call:
                _refuse(f"calls its sharded {type(module).__name__} on only some cells")
            mode.is_paused = True
            self._releases[module] = hold_gathered(module)
            mode.is_paused = False

        hook = never_compiled(before)
        with contextlib.ExitStack() as hooks:
            for module in (*self._units, *data_parallel_wrappers()):
                hooks.enter_context(module.register_forward_pre_hook(hook, prepend=True))
            with mode:
                yield

    def check_backward(self, logits: Tensor, first_node: int) -> None:
        """Raise if the backward of a call would communicate. Its nodes begin at `first_node`."""
        for node in nodes_since(logits, first_node) if self._is_distributed else ():
            function = function_of(node)
            if function is not None and function.__module__.startswith(_DISTRIBUTED):
                _refuse(f"communicates in backward, by {function.__name__}")
