"""Reads the joiner and the predictor of a transducer from the transformers library.

All such models have the same submodules, `joint` and `decoder` (the predictor), and differ only in
the names of their classes.
"""

from dataclasses import dataclass
from typing import Any

import torch

from transduct._models.family import Transducer
from transduct._models.joiner import Joiner
from transduct._models.predictors import LstmPredictor
from transduct._models.recognition import check_methods, has_foreign_forward, unwrapped, wrappers_of
from transduct._models.skipped import check_skipped_by_decoder
from transduct._models.weights import embedding, linear, lstm_layers
from transduct._torch_internals import has_forward_hooks

# Settings of `generate` that change which token is chosen, with the values at which they don't.
_UNSUPPORTED_SETTINGS = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "no_repeat_ngram_size": 0,
    "repetition_penalty": 1,
    "sequence_bias": [],
}


@dataclass(frozen=True)
class Layout:
    """The `class_name`s of one family's models, predictors and joiners."""

    models: tuple[str, ...]
    predictors: tuple[str, ...]
    joints: tuple[str, ...]

    def joiner(self, model: Any, durations: tuple[int, ...]) -> Joiner:
        """The model's joiner, whose outputs must be those that its configuration counts."""
        joint = unwrapped(model.joint)
        check_methods(joint, ("forward",), self.joints, "joint")
        tokens, outputs = model.config.vocab_size, getattr(unwrapped(joint.head), "out_features", 0)
        if durations and outputs and outputs != tokens + len(durations):
            raise TypeError(
                f"its joiner has {outputs} outputs, but its config has {tokens} tokens and "
                f"{len(durations)} durations"
            )
        return Joiner(joint.activation, joint.head, (joint, *wrappers_of(model.joint)))

    def _predictor(self, model: Any) -> LstmPredictor:
        predictor = unwrapped(model.decoder)
        check_methods(predictor, ("forward",), self.predictors, "predictor")
        check_skipped_by_decoder(predictor, *wrappers_of(model.decoder))
        return LstmPredictor(
            embedding(predictor.embedding),
            lstm_layers(predictor.lstm),
            projection=linear(predictor.decoder_projector, "the predictor's projection"),
        )

    def read(self, model: Any, durations: tuple[int, ...] = ()) -> Transducer:
        """The weights and settings with which our decoder matches the model's own `generate`."""
        if has_forward_hooks(model):
            raise TypeError("the model has hooks, which the decoder would not run")
        if has_foreign_forward(model):
            raise TypeError("the forward of the model has been replaced")
        joiner, settings = self.joiner(model, durations).for_decoder(), model.generation_config
        blank, outputs = model.config.blank_token_id, len(joiner["weight"])
        if settings.decoder_start_token_id not in (None, blank):
            raise TypeError(
                f"its generation_config starts from the token {settings.decoder_start_token_id}, "
                f"but its blank is {blank}"
            )
        for name, neutral in _UNSUPPORTED_SETTINGS.items():
            if getattr(settings, name, None) not in (None, neutral):
                raise TypeError(f"its generation_config sets {name}, which the decoder can't apply")
        # Under TDT the list also holds the durations' outputs, which are no tokens.
        suppressed = [x for x in settings.suppress_tokens or () if x < outputs - len(durations)]
        if suppressed:
            bias = joiner["weight"].new_zeros(outputs)
            bias[suppressed] = -torch.inf
            joiner["bias"] = bias if joiner["bias"] is None else bias + joiner["bias"]
        return Transducer(
            predictor=self._predictor(model),
            blank=blank,
            durations=durations,
            max_symbols=model.max_symbols_per_step,
            **joiner,
        )
