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
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from transduct._torch_internals import is_ready_for_backward, running_data_parallel

_wrappers: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()
# The wrappers whose latest forward has already been followed by a backward pass. DDP's own
# flags can't tell this: they stay set after the backward pass. Only `check` below adds to this set.
_finished: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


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


def _note_backward(wrapper: DistributedDataParallel) -> None:
    """Put the wrapper in `_finished` until its next forward."""

    def note_forward(*_: Any) -> None:
        _finished.discard(wrapper)
        handle.remove()

    if wrapper not in _finished:
        _finished.add(wrapper)
        handle = wrapper.register_forward_pre_hook(note_forward)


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


def with_averaging_check(weight: Tensor) -> Tensor:
    """`weight`, or an alias whose backward raises if its DDP wrapper will not average it."""
    if torch.compiler.is_compiling() or not _wrappers or not torch.distributed.is_initialized():
        return weight
    running = running_data_parallel()
    is_inside = running is not None and len(_wrappers) == 1  # The usual case needs no search.
    if is_inside or not (torch.is_grad_enabled() and weight.requires_grad):
        return weight
    leaves = _leaves_of(weight)
    owners = [x for x in _wrappers if not leaves.isdisjoint(x.parameters())]
    # Under `no_sync`, `require_backward_grad_sync` is false, and the user wants no average.
    if not owners or any(x is running or not x.require_backward_grad_sync for x in owners):
        return weight
    # The copy lets two losses share one backward pass, in which the first marks the wrapper.
    finished = set(_finished)

    def check(gradient: Tensor) -> None:
        ready = [x for x in owners if x not in finished and is_ready_for_backward(x)]
        if not ready:
            raise RuntimeError(
                "the output layer belongs to a DistributedDataParallel whose forward has not run "
                "for this step, so its gradients would not be averaged. Compute the loss inside "
                "the forward of the module that it wraps"
            )
        for wrapper in ready:
            _note_backward(wrapper)

    alias = weight.view_as(weight)
    alias.register_hook(check)
    return alias
