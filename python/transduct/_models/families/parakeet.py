"""transformers' `ParakeetForRNNT`, and `ParakeetForTDT`, which derives from it."""

from dataclasses import replace
from typing import Any

from transduct._models.family import RESTART_AFTER_FEATURES, Family, Transducer
from transduct._models.recognition import is_a
from transduct._models.transformers_base.fused import FusedTransformersModel
from transduct._models.transformers_base.layout import Layout

_LAYOUT = Layout(
    models=("transformers.ParakeetForRNNT", "transformers.ParakeetForTDT"),
    predictors=("transformers.ParakeetRNNTDecoder",),
    joints=("transformers.ParakeetRNNTJointNetwork",),
)


def _durations_of(model: Any) -> tuple[int, ...]:
    return tuple(model.config.durations) if is_a(model, "transformers.ParakeetForTDT") else ()


def _read(model: Any) -> Transducer:
    """The model for the decoder, with restarts: after a sentence its predictor can skip speech."""
    frames = RESTART_AFTER_FEATURES // model.config.encoder_config.subsampling_factor
    return replace(_LAYOUT.read(model, _durations_of(model)), restart_after=frames)


class FusedParakeet(FusedTransformersModel):
    """A Parakeet whose calls with labels use the fused loss."""

    _layout = _LAYOUT
    _durations_of = staticmethod(_durations_of)

    @staticmethod
    def _has_standard_loss(model: Any, function: Any) -> bool:
        from transformers.loss.loss_rnnt import ParakeetForRNNTLoss
        from transformers.loss.loss_tdt import ParakeetForTDTLoss

        standard = ParakeetForTDTLoss if _durations_of(model) else ParakeetForRNNTLoss
        return (function or model.loss_function) is standard

    def _new_output(self, encoder_outputs: Any, **fields: Any) -> Any:
        from transformers.models.parakeet.modeling_parakeet import ParakeetRNNTOutput

        return ParakeetRNNTOutput(**fields)


FAMILY = Family(
    classes=_LAYOUT.models,
    read=_read,
    fused=FusedParakeet,
    speech_classes={"parakeet_tdt": "ParakeetForTDT", "parakeet_rnnt": "ParakeetForRNNT"},
)
