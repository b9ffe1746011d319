"""transformers' `NemotronAsrStreamingForRNNT` and `Nemotron3_5AsrForRNNT`.

Their own loss raises. Fused, they have the loss of `ParakeetForRNNT`.
"""

import importlib
from typing import Any

import torch

from transduct._models.family import Family
from transduct._models.recognition import is_a
from transduct._models.transformers_base.fused import FusedTransformersModel
from transduct._models.transformers_base.layout import Layout

# What the names of each model's classes start with, and its package in `transformers.models`.
_PACKAGES = {"NemotronAsrStreaming": "nemotron_asr_streaming", "Nemotron3_5Asr": "nemotron3_5_asr"}
_LAYOUT = Layout(
    models=tuple(f"transformers.{prefix}ForRNNT" for prefix in _PACKAGES),
    predictors=tuple(f"transformers.{prefix}RNNTDecoder" for prefix in _PACKAGES),
    joints=tuple(f"transformers.{prefix}RNNTJointNetwork" for prefix in _PACKAGES),
)


def _output_class(model: Any) -> Any:
    prefix = next(x for x in _PACKAGES if is_a(model, f"transformers.{x}ForRNNT"))
    package = _PACKAGES[prefix]
    module = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
    return getattr(module, f"{prefix}RNNTOutput")


class FusedNemotron(FusedTransformersModel):
    """A Nemotron whose calls with labels use the fused loss."""

    _layout = _LAYOUT

    @staticmethod
    def _has_standard_loss(model: Any, function: Any) -> bool:
        from transformers.loss.loss_rnnt import ParakeetForRNNTLoss
        from transformers.loss.loss_utils import ForCausalLMLoss

        # `ForCausalLMLoss` is the default, which transformers gives to a model that names no loss.
        return function in (None, ParakeetForRNNTLoss, ForCausalLMLoss)

    def _new_output(self, encoder_outputs: Any, **fields: Any) -> Any:
        return _output_class(self)(
            encoder_cache=getattr(encoder_outputs, "cache", None),
            padding_cache=getattr(encoder_outputs, "padding_cache", None),
            **fields,
        )


def _encoder_arguments(processor: Any, count: int) -> dict[str, Any]:
    """The processor's own lookahead, and its prompt that leaves the language to the model."""
    arguments = {"num_lookahead_tokens": processor.default_num_lookahead_tokens}
    if hasattr(processor, "prompt_dictionary"):
        arguments["prompt_ids"] = torch.full((count,), processor.prompt_dictionary["auto"])
    return arguments


FAMILY = Family(
    classes=_LAYOUT.models,
    read=_LAYOUT.read,
    fused=FusedNemotron,
    speech_classes={package: f"{prefix}ForRNNT" for prefix, package in _PACKAGES.items()},
    encoder_arguments=_encoder_arguments,
)
