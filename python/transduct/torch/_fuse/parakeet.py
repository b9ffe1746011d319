"""The fused forward pass of transformers' ParakeetForTDT and ParakeetForRNNT."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from transduct._models.families import (
    Joiner,
    defined_by,
    parakeet_durations,
    parakeet_joiner,
    unwrapped,
)
from transduct.torch._fuse.mixin import Mixin, mix_in
from transduct.torch._fuse.refusal import check_output_layer, check_skipped, refusal, wrappers_of
from transduct.torch._joint import JointRNNTLoss

_OWN_FORWARDS = ("transformers.ParakeetForTDT", "transformers.ParakeetForRNNT")


def _checked_joiner(model: Any) -> Joiner:
    joint = unwrapped(model.joint)
    joiner = parakeet_joiner(joint)
    check_output_layer(joint.head)
    check_skipped(*wrappers_of(model.joint), joint, joint.activation)
    tokens, durations = model.config.vocab_size, len(parakeet_durations(model))
    if durations and joiner.output_layer.out_features != tokens + durations:
        raise TypeError(
            f"its joiner has {joiner.output_layer.out_features} outputs, but its config has "
            f"{tokens} tokens and {durations} durations"
        )
    return joiner


def _loss_settings(model: Any) -> dict[str, Any]:
    """The keywords that the model's loss function takes when a call gives none."""
    from transformers.loss.loss_rnnt import ParakeetForRNNTLoss
    from transformers.loss.loss_tdt import ParakeetForTDTLoss

    function, bound = model.loss_function, {}
    if type(function) is partial:
        bound = function.keywords
        function = function.func
    is_tdt = bool(parakeet_durations(model))
    own = ParakeetForTDTLoss if is_tdt else ParakeetForRNNTLoss
    if function is not own:
        raise TypeError(f"its loss_function is not transformers' {own.__name__}")
    return {"reduction": "mean" if is_tdt else "mean_volume", "sigma": 0.0, **bound}


def _loss(
    model: Any, encoder_outputs: Any, predicted: Tensor, labels: Tensor, keywords: dict[str, Any]
) -> Tensor:
    try:
        joiner, settings = _checked_joiner(model), {**_loss_settings(model), **keywords}
    except TypeError as reason:
        raise refusal(reason) from None
    config, durations, reduction = model.config, parakeet_durations(model), settings["reduction"]
    loss = JointRNNTLoss(
        blank=config.blank_token_id,
        activation=joiner.activation,
        negative_slope=joiner.negative_slope,
        reduction="mean_per_label" if reduction == "mean" else reduction,
        durations=durations or None,
        sigma=settings["sigma"] if durations else 0.0,
    )
    encoded, mask = encoder_outputs.pooler_output, encoder_outputs.attention_mask
    if mask is None:
        mask = torch.ones(encoded.shape[:2], dtype=torch.bool)
    labels = labels.to(encoded.device)
    padding = config.pad_token_id if durations else config.blank_token_id
    lengths = mask.sum(-1).to(encoded.device), (labels != padding).sum(-1)
    value: Tensor = loss(
        encoded, predicted.to(encoded.device), labels, *lengths, output_layer=joiner.output_layer
    )
    return value


class FusedParakeet(Mixin):
    """`forward` has transformers' arguments, since Trainer and `generate` read its signature."""

    def forward(
        self: Any,
        input_features: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_cache: Any = None,
        use_decoder_cache: bool | None = None,
        encoder_outputs: Any = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """With `labels`, the output has the loss and no logits. Without, it is as before."""
        if labels is None:
            return super().forward(  # type: ignore[misc]
                input_features=input_features,
                attention_mask=attention_mask,
                decoder_input_ids=decoder_input_ids,
                decoder_cache=decoder_cache,
                use_decoder_cache=use_decoder_cache,
                encoder_outputs=encoder_outputs,
                **kwargs,
            )
        from transformers.models.parakeet.generation_parakeet import ParakeetRNNTDecoderCache
        from transformers.models.parakeet.modeling_parakeet import ParakeetRNNTOutput

        if decoder_input_ids is None:
            raise ValueError("labels need decoder_input_ids: blank, and then the labels")
        return_dict = kwargs.pop("return_dict", None)
        if return_dict is None:
            return_dict = self.config.return_dict
        if encoder_outputs is None:
            encoder_outputs = self.get_audio_features(
                input_features=input_features,
                attention_mask=attention_mask,
                return_dict=True,
                **kwargs,
            )
        if attention_mask is not None and encoder_outputs.attention_mask is None:
            raise ValueError(
                "the encoder's output has no attention_mask, so its padding would count as speech"
            )
        if use_decoder_cache and decoder_cache is None:
            decoder_cache = ParakeetRNNTDecoderCache(self.config)
        predicted = self.decoder(decoder_input_ids, cache=decoder_cache)
        output = ParakeetRNNTOutput(
            loss=_loss(self, encoder_outputs, predicted, labels, kwargs),
            last_hidden_state=encoder_outputs.last_hidden_state,
            pooler_output=encoder_outputs.pooler_output,
            hidden_states=encoder_outputs.hidden_states,
            attentions=encoder_outputs.attentions,
            decoder_cache=decoder_cache,
        )
        return output if return_dict else output.to_tuple()


def fuse_parakeet(model: Any) -> None:
    """Fuse in place, or raise TypeError with the reason."""
    if not isinstance(model, FusedParakeet) and defined_by(model, "forward") not in _OWN_FORWARDS:
        raise TypeError(f"{type(model).__name__} has a forward of its own")
    _checked_joiner(model)
    _loss_settings(model)
    mix_in(FusedParakeet, model)
