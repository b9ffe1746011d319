"""`fuse`, which makes another library's model train with the fused loss.

The model's family (`_models/families`) supplies a class of overriding methods, and `mixin.py` gives
those methods to the existing model object.
"""

from typing import TypeVar

from torch.nn import Module

from transduct._models.families import nemo, parakeet
from transduct._models.fused import refusing
from transduct._models.recognition import unwrapped
from transduct._models.registry import family_of
from transduct._moved import keep_former_module
from transduct.torch._fuse.mixin import mix_in

Model = TypeVar("Model", bound=Module)

keep_former_module("transduct.torch._fuse.nemo", nemo.FusedJoint, nemo.FusedNemoModel)
keep_former_module("transduct.torch._fuse.parakeet", parakeet.FusedParakeet)


def fuse(model: Model) -> Model:
    """Make a model compute its loss with `JointRNNTLoss`, which never makes the logits.

    A call with labels then gives the same loss and gradients, with the model's own reduction and
    options, and no logits. A batch norm acts as in `eval()` while its parameters are frozen. Other
    calls, the state dict, saving and generation stay as they are. Copies and pickles of the model
    are fused too. Fusing again changes nothing.

    Args:
        model: A Parakeet or Nemotron transducer of transformers, or an RNN-T or TDT model of NeMo.
            It may be wrapped by peft, DistributedDataParallel or `torch.compile`.

    Returns:
        `model` itself.

    Raises:
        TypeError: For any other model, or one whose joiner or loss the fused loss can't stand
            for. The model is then unchanged. If it becomes such a model later, calling it with
            labels raises.
    """
    inner = unwrapped(model)
    with refusing():
        overrides = family_of(inner).fused
        if isinstance(overrides, str):  # A family that can't be fused gives the reason instead.
            raise TypeError(overrides)
        overrides.check_model(inner)
        mix_in(overrides, inner)
    inner._fuse_parts()  # This method of `FusedModel` gives submodules their own overrides.
    return model
