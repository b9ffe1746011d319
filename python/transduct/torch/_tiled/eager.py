"""Keeps the tiled losses out of compiled, traced and captured graphs.

These losses copy values to the host, and the host decides from them which cells to compute next. A
graph would replay the decisions of one batch for every other batch.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from transduct._torch_internals import (
    are_transforms_active,
    break_graph,
    is_batch_of_gradients,
    is_exporting,
    is_faking,
    never_compiled,
)

Function = TypeVar("Function", bound=Callable[..., Any])

_WHY = "the transducer loss from PyTorch's operators sums its lattice on the host, so it can't"


def _refuse_tracing() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{_WHY} be captured in a CUDA graph")
    if are_transforms_active():
        raise RuntimeError(f"{_WHY} be under torch.func's transforms; use backward")
    if is_exporting() or is_faking() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise RuntimeError(f"{_WHY} be traced, by torch.export or otherwise; trace the model alone")


def runs_eagerly(function: Function) -> Function:
    """Make `torch.compile` break its graph at `function`, and other kinds of tracing raise."""

    def checked(*arguments: Any, **keywords: Any) -> Any:
        _refuse_tracing()
        if any(isinstance(x, torch.Tensor) and is_batch_of_gradients(x) for x in arguments):
            raise RuntimeError(f"{_WHY} take is_grads_batched=True; take the gradients in turn")
        return function(*arguments, **keywords)

    uncompiled = never_compiled(checked)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            break_graph(f"{_WHY} be in a graph with fullgraph=True")
        elif "torch._dynamo" not in sys.modules:  # `uncompiled` would spend a second importing it.
            return checked(*arguments, **keywords)
        return uncompiled(*arguments, **keywords)

    return cast(Function, call)
