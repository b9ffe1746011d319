"""Turns a model's joiner modules into arguments for the fused loss or for the decoder.

Both compute the joiner in C++, from a weight, a bias and the name of an activation. If the modules
would compute anything else, these functions raise a TypeError that says why.
"""

from dataclasses import dataclass
from typing import Any

import torch

from transduct._models.recognition import class_name, is_a, unwrapped, wrappers_of
from transduct._models.skipped import check_skipped_by_decoder, check_skipped_by_loss
from transduct._models.weights import linear

_ACTIVATIONS = {
    "torch.ReLU": "relu",
    "torch.Tanh": "tanh",
    "torch.Sigmoid": "sigmoid",
    "torch.SiLU": "silu",
    "torch.LeakyReLU": "leaky_relu",
    "torch.GELU": "gelu",
    "torch.Identity": "identity",
    "transformers.GELUActivation": "gelu",
    "transformers.SiLUActivation": "silu",
    "transformers.LinearActivation": "identity",
}


def check_plain_linear(layer: Any) -> None:
    """Raise TypeError unless the layer's forward is that of `torch.nn.Linear`."""
    if isinstance(layer, torch.nn.parallel.DistributedDataParallel):
        raise TypeError(
            "output_layer is a DistributedDataParallel, which averages its gradients only if the "
            "loss is computed inside its forward: wrap a module that holds the layer and the loss, "
            "or give tiled_rnnt_loss a whole joiner that is so wrapped"
        )
    if getattr(type(layer), "forward", None) is not torch.nn.Linear.forward:
        raise TypeError(
            f"output_layer must be a torch.nn.Linear, but {type(layer).__name__} has another "
            "forward. If that is affine, pass its weight and bias to joint_rnnt_loss; "
            "tiled_rnnt_loss takes any joiner"
        )


@dataclass(frozen=True)
class Joiner:
    """`output_layer(dropout(activation(encoder_out + predictor_out)))`, as a model's own modules.

    `containers` are the modules round these three, such as a `Sequential` and its wrappers. They
    will not be called either, so they are checked for hooks too.
    """

    activation: Any
    output_layer: Any
    containers: tuple[Any, ...]
    dropout: Any = None

    def _activation_options(self) -> dict[str, Any]:
        name = _ACTIVATIONS.get(class_name(type(self.activation)))
        # Our `gelu` is the erf form, so `GELU(approximate="tanh")` is refused.
        if name is None or getattr(self.activation, "approximate", "none") != "none":
            known = ", ".join(sorted(set(_ACTIVATIONS.values())))
            raise TypeError(
                f"the joiner's activation is {self.activation}, which is not one of {known}"
            )
        slope = getattr(self.activation, "negative_slope", 0.0)
        return {"activation": name, "negative_slope": slope}

    def _skipped(self) -> list[Any]:
        return [*self.containers, self.activation, *filter(None, [self.dropout])]

    def for_decoder(self) -> dict[str, Any]:
        """The fields of a `Transducer` that the joiner decides."""
        options = self._activation_options()
        check_skipped_by_decoder(*self._skipped())
        weight, bias = linear(self.output_layer, "the joiner's output layer")
        return {"weight": weight, "bias": bias, **options}

    def for_loss(self) -> dict[str, Any]:
        """The arguments of `JointRNNTLoss` that the joiner decides."""
        options, layer = self._activation_options(), unwrapped(self.output_layer)
        if is_a(layer, "peft.BaseTunerLayer"):
            raise TypeError(
                "the joiner's output layer has an adapter. Name that layer in peft's "
                "exclude_modules, and in modules_to_save if it is to be trained"
            )
        check_plain_linear(layer)
        check_skipped_by_loss(*self._skipped(), *wrappers_of(self.output_layer))
        is_dropping = self.dropout is not None and self.dropout.training
        return {"output_layer": layer, "dropout": self.dropout.p if is_dropping else 0.0, **options}
