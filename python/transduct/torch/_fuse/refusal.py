"""What no family's fused model may have, and how the user is told."""

from typing import Any

from transduct._models.families import Joiner, is_a
from transduct.torch._output_layer import check_layer


def refusal(reason: TypeError) -> TypeError:
    """The error for the user: the reason, and what to call."""
    return TypeError(
        f"this model can't be fused: {reason}. In your own training step, call "
        "transduct.torch.JointRNNTLoss on the encoder's and predictor's outputs, or "
        "transduct.torch.rnnt_loss, tdt_loss or multiblank_loss on the logits"
    )


def check_output_layer(joiner: Joiner) -> None:
    """Raise TypeError unless the output layer is a plain `Linear`."""
    if is_a(joiner.output_layer, "peft.BaseTunerLayer"):
        raise TypeError(
            "the joiner's output layer has an adapter. Name that layer in peft's exclude_modules, "
            "and in modules_to_save if it is to be trained"
        )
    check_layer(joiner.output_layer)


def check_no_hooks(*skipped: Any) -> None:
    """Raise TypeError if a module that the fused loss never calls has hooks."""
    for module in skipped:
        before = module._forward_pre_hooks or module._backward_pre_hooks
        after = module._forward_hooks or module._backward_hooks
        if before or after:
            raise TypeError(
                f"the joiner's {type(module).__name__} has hooks, which the fused loss would not "
                "run. Put them, or FSDP, on the output layer or on the whole model"
            )
