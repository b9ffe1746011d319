"""Gives another library's model the fused loss."""

from typing import TypeVar

from torch.nn import Module

from transduct._models.families import describe
from transduct.torch._fuse.nemo import fuse_nemo
from transduct.torch._fuse.parakeet import fuse_parakeet
from transduct.torch._fuse.refusal import refusal

Model = TypeVar("Model", bound=Module)


def fuse(model: Model) -> Model:
    """Make a model compute its loss with `JointRNNTLoss`, which never makes the logits.

    A call with labels then gives the same loss and gradients, with the model's own reduction and
    options, and no logits. Other calls, the state dict, saving and generation stay as they are.
    Copies and pickles of the model are fused too. Fusing again changes nothing.

    Args:
        model: A `ParakeetForTDT` or `ParakeetForRNNT` of transformers, or an RNN-T or TDT model of
            NeMo. It may be wrapped by peft, DistributedDataParallel or `torch.compile`.

    Returns:
        `model` itself.

    Raises:
        TypeError: For any other model, or one whose joiner or loss the fused loss can't stand
            for. The model is then unchanged. If it becomes such a model later, the call raises.
    """
    try:
        parts = describe(model)
        if parts.family == "transformers":
            fuse_parakeet(parts.model)
        elif parts.family == "nemo":
            fuse_nemo(parts.model)
        else:
            raise TypeError("torchaudio's RNNT returns logits and leaves the loss to its caller")
    except TypeError as reason:
        raise refusal(reason) from None
    return model
