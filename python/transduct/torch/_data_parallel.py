"""Raises when DistributedDataParallel (DDP) would not average the output layer's gradient.

DDP averages gradients only in a backward pass that follows its own forward. The fused loss reads
the output layer's weight and never calls the joiner. So if only the joiner is wrapped in DDP, that
forward never runs, and each rank would train a different layer without any error.

A parameter has no reference to its DDP wrapper, so a global hook records every wrapper as it is
constructed. The loss then looks among their parameters for its weight, or for those that the weight
is computed from.
"""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from transduct._torch_internals import (
    has_had_backward,
    is_in_backward,
    is_ready_for_backward,
    note_backward,
    running_data_parallel,
)

_wrappers: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()
# This holds the wrapper in whose forward the latest loss was computed, if there was one.
_around_latest_loss: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


def _note_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Record a new DDP wrapper. PyTorch calls this whenever any module is assigned a child."""
    if isinstance(parent, DistributedDataParallel):
        _wrappers.add(parent)


nn.modules.module.register_module_module_registration_hook(_note_wrapper)
if torch.distributed.is_available() and torch.distributed.is_initialized():
    # Wrappers may have been constructed before this import.
    _wrappers.update(x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel))


def data_parallel_wrappers() -> list[DistributedDataParallel]:
    """Every live DDP wrapper."""
    return list(_wrappers)


def _leaves_of(tensor: Tensor) -> set[Tensor]:
    """The tensors that get a gradient through `tensor`, such as the two factors of weight norm."""
    if tensor.grad_fn is None:
        return {tensor}
    nodes: list[Any] = [tensor.grad_fn]
    seen = set(nodes)
    for node in nodes:
        earlier = {x for x, _ in node.next_functions if x is not None} - seen
        nodes += earlier
        seen |= earlier
    return {node.variable for node in nodes if hasattr(node, "variable")}


def _enclosing_wrapper() -> DistributedDataParallel | None:
    """The wrapper in whose forward this loss runs, or first ran if a checkpoint recomputes it."""
    running: DistributedDataParallel | None = running_data_parallel()
    if running is None and is_in_backward():
        return next(iter(_around_latest_loss), None)
    _around_latest_loss.clear()
    if running is not None:
        _around_latest_loss.add(running)
    return running


def with_averaging_check(weight: Tensor) -> Tensor:
    """`weight`, or an alias whose backward raises if its DDP wrapper will not average it.

    DDP's own state does not show that a backward pass has used up its latest forward. So the alias
    also notes each backward pass on the wrapper, for the check of the next step.
    """
    if torch.compiler.is_compiling() or not _wrappers or not torch.distributed.is_initialized():
        return weight
    running = _enclosing_wrapper()  # A reentrant checkpoint's first run has no gradients.
    if not (torch.is_grad_enabled() and weight.requires_grad):
        return weight
    if running is not None and len(_wrappers) == 1:  # The usual case needs no search.
        owners = [running]
    else:
        leaves = _leaves_of(weight)
        owners = [x for x in _wrappers if not leaves.isdisjoint(x.parameters())]
    if running in owners:
        return _with_hook(weight, lambda _gradient: note_backward(running))
    # Under `no_sync`, `require_backward_grad_sync` is false, and the user wants no average.
    if not owners or not all(x.require_backward_grad_sync for x in owners):
        return weight
    # This is decided now, since another loss of the same backward pass may note that pass first.
    # A checkpoint's recomputation may come later than that note.
    unused = [x for x in owners if is_in_backward() or not has_had_backward(x)]
    # A forward without gradients hides that an earlier one has prepared the wrapper.
    prepared = [x for x in unused if is_ready_for_backward(x)]

    def check(_gradient: Tensor) -> None:
        ready = prepared or [x for x in unused if is_ready_for_backward(x)]
        if not ready:
            raise RuntimeError(
                "the output layer belongs to a DistributedDataParallel whose forward has not run "
                "for this step, so its gradients would not be averaged. Compute the loss inside "
                "the forward of the module that it wraps"
            )
        for wrapper in ready:
            note_backward(wrapper)

    return _with_hook(weight, check)


def _with_hook(weight: Tensor, hook: Callable[[Tensor], None]) -> Tensor:
    """An alias of `weight` that calls `hook` with its gradient. The hook ends with the graph."""
    alias = weight.view_as(weight)
    alias.register_hook(hook)
    return alias
