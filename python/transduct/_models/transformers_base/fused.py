"""The fused forward pass of a transducer of transformers."""

import inspect
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from transduct._models.fused import FusedModel, refusing
from transduct._models.recognition import check_class_method, unwrapped
from transduct._models.transformers_base.layerdrop import safe_layerdrop
from transduct._models.transformers_base.layout import Layout
from transduct._models.transformers_base.trainer import Accumulation, adapt_trainer


def _count_frames(encoder_outputs: Any, has_input_mask: bool) -> Tensor:
    """The frames of each utterance, without its padding."""
    if encoder_outputs.attention_mask is not None:
        counts: Tensor = encoder_outputs.attention_mask.sum(-1)
        return counts
    utterances, frames, _ = encoder_outputs.pooler_output.shape
    if has_input_mask or utterances > 1:
        owner = "the encoder's output" if has_input_mask else "this batch of several utterances"
        raise ValueError(
            f"{owner} has no attention_mask, so its padding would count as speech. If no "
            "utterance is padded, give a mask of ones"
        )
    return torch.full((utterances,), frames)


class FusedTransformersModel(FusedModel):
    """A family sets `_layout`, and overrides the three methods that follow it as needed."""

    _layout: ClassVar[Layout]
    _accumulation: Accumulation | None = None  # It is set during a step of Trainer.

    @staticmethod
    def _durations_of(model: Any) -> tuple[int, ...]:
        """The durations of a TDT model. An RNN-T has none."""
        return ()

    @staticmethod
    def _has_standard_loss(model: Any, function: Any) -> bool:
        """Whether `function` is the family's transducer loss. None means the model's default."""
        raise NotImplementedError

    def _new_output(self, encoder_outputs: Any, **fields: Any) -> Any:
        """The family's output class, with these fields and any of its own."""
        raise NotImplementedError

    @classmethod
    def check_model(cls, model: Any) -> None:
        check_class_method(model, "forward", cls._layout.models, "model")
        cls._layout.joiner(model, cls._durations_of(model)).for_loss()
        cls._loss_settings(model)

    @classmethod
    def _loss_settings(cls, model: Any) -> dict[str, Any]:
        """The keywords that the model's loss function takes when a call gives none."""
        function, bound = vars(model).get("_loss_function"), {}
        if type(function) is partial:
            bound, function = function.keywords, function.func
        if not cls._has_standard_loss(model, function):
            raise TypeError("its loss_function is not transformers' own transducer loss")
        reduction = "mean" if cls._durations_of(model) else "mean_volume"
        return {"reduction": reduction, "sigma": 0.0, **bound}

    # Importing the trainers takes seconds, so they are adapted once the program has imported them.
    # That may be before the model is fused, before a Trainer is made for it, or later still.

    def _fuse_parts(self) -> None:
        super()._fuse_parts()
        adapt_trainer()

    @property
    def accepts_loss_kwargs(self) -> bool:
        """A new Trainer asks this. If it is false, Trainer averages accumulated batches."""
        adapt_trainer()
        return False

    def train(self, mode: bool = True) -> Any:
        adapt_trainer()
        return super().train(mode)

    def _count_labels(self: Any, labels: Tensor) -> Tensor:
        """The labels of each utterance, without its padding.

        The processors pad with `pad_token_id`, and transformers' RNN-T loss expects blanks. So for
        an RNN-T, a batch with any blank is taken to be padded with blanks. Only the run at the end
        of a row counts as padding.
        """
        pad, blank = self.config.pad_token_id, self.config.blank_token_id
        is_padding = torch.zeros_like(labels, dtype=torch.bool) if pad is None else labels == pad
        if not self._durations_of(self):
            is_padding = torch.where((labels == blank).any(), labels == blank, is_padding)
        counts: Tensor = labels.shape[-1] - is_padding.flip(-1).cumprod(-1).sum(-1)
        return counts

    def _loss(
        self: Any, encoded: Tensor, predicted: Tensor, frames: Tensor, labels: Tensor, keywords: Any
    ) -> Tensor:
        durations = self._durations_of(self)
        with refusing():
            joiner = self._layout.joiner(self, durations).for_loss()
            settings = {**self._loss_settings(self), **keywords}
        reduction, layer = settings["reduction"], joiner.pop("output_layer")
        criterion = self._loss_class(
            blank=self.config.blank_token_id,
            # transformers' "mean" first divides each cost by its number of labels.
            reduction="mean_per_label" if reduction == "mean" else reduction,
            durations=durations or None,
            sigma=settings["sigma"] if durations else 0.0,
            **joiner,
        )
        predicted, frames, labels = (x.to(encoded.device) for x in (predicted, frames, labels))
        counts = self._count_labels(labels)
        if durations and self.config.pad_token_id is not None:
            # Padding that precedes a label becomes a blank, which the loss refuses as a label.
            labels = labels.masked_fill(labels == self.config.pad_token_id, criterion.blank)
        loss: Tensor = criterion(encoded, predicted, labels, frames, counts, output_layer=layer)
        if self._accumulation is not None:
            loss = loss * self._accumulation.weight(reduction, counts)
        return loss

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        """With `labels`, the output has the loss and no logits. Without, it is the model's own."""
        if arguments:  # Name them by the original signature, which `fuse` gives this method.
            names = inspect.signature(type(self).forward).parameters
            keywords = dict(**dict(zip([*names][1:], arguments, strict=False)), **keywords)
        labels = keywords.pop("labels", None)
        if labels is None:
            return super().forward(**keywords)  # type: ignore[misc]

        history = keywords.pop("decoder_input_ids", None)
        if history is None:
            raise ValueError("labels need decoder_input_ids: blank, and then the labels")
        if any([keywords.pop(name, None) for name in ("decoder_cache", "use_decoder_cache")]):
            raise ValueError("the decoder's cache holds one step, so it can't be used with labels")
        return_dict = keywords.pop("return_dict", None)
        encoder_outputs = keywords.pop("encoder_outputs", None)
        if encoder_outputs is None:
            with safe_layerdrop(unwrapped(self.encoder)):
                encoder_outputs = self.get_audio_features(**keywords, return_dict=True)
        frames = _count_frames(encoder_outputs, keywords.get("attention_mask") is not None)
        predicted = self.decoder(history)
        output = self._new_output(
            encoder_outputs,
            loss=self._loss(encoder_outputs.pooler_output, predicted, frames, labels, keywords),
            last_hidden_state=encoder_outputs.last_hidden_state,
            pooler_output=encoder_outputs.pooler_output,
            hidden_states=encoder_outputs.hidden_states,
            attentions=encoder_outputs.attentions,
        )
        is_tuple = not (self.config.return_dict if return_dict is None else return_dict)
        return output.to_tuple() if is_tuple else output

    def _decode_batch(self: Any, batch: dict[str, Any], decoder: Any) -> tuple[Any, Tensor]:
        """The encoder's outputs, and the `[B, U]` decoded tokens, padded as labels are."""
        of_encoder = {x: batch[x] for x in batch.keys() - {"labels", "decoder_input_ids"}}
        outputs = self.get_audio_features(**of_encoder, return_dict=True)
        frames = _count_frames(outputs, batch.get("attention_mask") is not None)
        found = decoder.decode(outputs.pooler_output, frames.cpu())
        rows = [torch.tensor(best.tokens, dtype=torch.long) for best, *_ in found]
        pad, blank = self.config.pad_token_id, self.config.blank_token_id
        tokens = torch.nn.utils.rnn.pad_sequence(rows, True, blank if pad is None else pad)
        return outputs, tokens.to(outputs.pooler_output.device)
