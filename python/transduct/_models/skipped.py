"""Checks that it is safe not to call a module whose work the fused loss or the decoder does.

Our C++ reproduces only what the module's class computes. A hook or a replaced `forward` would be
ignored without any error, so both are refused. Global forward hooks, such as a profiler's, are
allowed if a trial shows that they change nothing.
"""

from typing import Any

import torch

from transduct import _torch_internals as internals
from transduct._models.recognition import is_a, is_replaced


def _is_changed_by_global_hooks(module: Any) -> bool:
    """Whether the global forward hooks change a tensor, or fail, on a made-up call of `module`."""
    if not internals.has_global_forward_hooks():
        return False
    original = torch.tensor([[[-0.5, 0.5]]])
    given, made = original.clone(), original.clone()  # The call's input and output.
    try:
        results = internals.run_global_forward_hooks(module, given, made)
    except Exception:  # A hook that needs the module's real tensors can't be served.
        return True
    # A hook may return None or what it got. A pre-hook gets its input in a tuple.
    for result in results:
        returned = result[0] if isinstance(result, tuple) and len(result) == 1 else result
        if returned is not None and returned is not given and returned is not made:
            return True
    return any(internals.count_writes(x) or not torch.equal(x, original) for x in (given, made))


def _check_forward(module: Any, has_hooks: bool, stand_in: str, way_out: str = "") -> None:
    """In the errors, `stand_in` names what does the module's work, and `way_out` is advice."""
    name = type(module).__name__
    # The wrapper of `torch.compile` always has a `forward` of its own.
    if is_replaced(module, "forward") and not is_a(module, "torch.OptimizedModule"):
        raise TypeError(f"the forward of its {name} has been replaced")
    if has_hooks:
        raise TypeError(f"its {name} has hooks, which {stand_in} would not run{way_out}")
    if _is_changed_by_global_hooks(module):
        raise TypeError(
            f"a hook that is registered for all modules changes or needs its {name}, but "
            f"{stand_in} would not run it"
        )


def check_skipped_by_decoder(*modules: Any) -> None:
    """Raise TypeError if a call of one of the modules would do more than the decoder does."""
    for module in modules:
        _check_forward(module, internals.has_forward_hooks(module), "the decoder")


def check_skipped_by_loss(*modules: Any) -> None:
    """Raise TypeError if a call of one of the modules would do more than the fused loss does."""
    if internals.has_global_backward_hooks():
        raise TypeError(
            "a backward hook is registered for all modules, but the fused loss would not run it "
            "on the joiner. Register it on the modules that it is meant for"
        )
    for module in modules:
        if is_a(module, "torch.DistributedDataParallel"):
            raise TypeError(
                "a part of the joiner is a DistributedDataParallel, which would not average its "
                "gradients. Wrap the whole model"
            )
        has_hooks = internals.has_forward_hooks(module) or internals.has_backward_hooks(module)
        way_out = ". Put them, or FSDP, on the output layer or on the whole model"
        _check_forward(module, has_hooks, "the fused loss", way_out)
