"""What no family's fused model may have, and how the user is told."""

from typing import Any

from transduct._models.families import is_a, unwrapped
from transduct.torch._output_layer import check_layer


def refusal(reason: TypeError) -> TypeError:
    """The error for the user: the reason, and what to call."""
    return TypeError(
        f"this model can't be fused: {reason}. In your own training step, call "
        "transduct.torch.JointRNNTLoss on the encoder's and predictor's outputs, or "
        "transduct.torch.rnnt_loss, tdt_loss or multiblank_loss on the logits"
    )


def check_output_layer(wrapped: Any) -> None:
    """Raise TypeError unless it is a plain `Linear`, in wrappers that may be skipped."""
    layer = unwrapped(wrapped)
    if is_a(layer, "peft.BaseTunerLayer"):
        raise TypeError(
            "the joiner's output layer has an adapter. Name that layer in peft's exclude_modules, "
            "and in modules_to_save if it is to be trained"
        )
    check_layer(layer)
    check_skipped(*wrappers_of(wrapped))


def wrappers_of(module: Any) -> list[Any]:
    """The modules that `unwrapped` takes off."""
    inner = unwrapped(module)
    if inner is module:
        return []
    return [x for x in module.modules() if x is not inner and inner in x.modules()]


def check_not_replaced(module: Any, *methods: str) -> None:
    """Raise TypeError if the instance has a function of its own for one of its class's methods."""
    for method in methods:
        # Accelerate's offloading wraps `forward`, and keeps what it wraps in `_old_forward`.
        is_offloaded = method == "forward" and "_old_forward" in vars(module)
        own = vars(module).get("_old_forward" if is_offloaded else method)
        if own is not None and getattr(own, "__func__", None) is not getattr(type(module), method):
            raise TypeError(f"the {method} of its {type(module).__name__} has been replaced")


def check_skipped(*skipped: Any) -> None:
    """Raise TypeError if a call of these modules, which the fused loss omits, would do more."""
    for module in skipped:
        if is_a(module, "torch.DistributedDataParallel"):
            raise TypeError(
                "a part of the joiner is a DistributedDataParallel, which would not average its "
                "gradients. Wrap the whole model"
            )
        if not is_a(module, "torch.OptimizedModule"):  # It always has a `forward` of its own.
            check_not_replaced(module, "forward")
        before = module._forward_pre_hooks or module._backward_pre_hooks
        after = module._forward_hooks or module._backward_hooks
        if before or after:
            raise TypeError(
                f"its {type(module).__name__} has hooks, which the fused loss would not "
                "run. Put them, or FSDP, on the output layer or on the whole model"
            )
