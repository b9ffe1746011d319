"""What a family of models provides. Its functions refuse a model by a TypeError that says why."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from transduct._models.fused import FusedModel
from transduct._models.predictors import Predictor

# The decoder's `restart_after`, in feature frames of 10 ms, before the encoder subsamples them. It
# is longer than the wait between a sentence's tokens.
RESTART_AFTER_FEATURES = 128


@dataclass(frozen=True)
class Transducer:
    """A model after its encoder, as the arguments of `Decoder`. None leaves its default."""

    predictor: Predictor
    weight: Tensor
    bias: Tensor | None
    blank: int
    activation: str
    negative_slope: float
    durations: tuple[int, ...] = ()
    max_symbols: int | None = None
    restart_after: int | None = None
    tokenizer: Any = None


@dataclass(frozen=True)
class Family:
    """Models that keep their parts in the same places.

    Attributes:
        classes: The `class_name` of each. Their subclasses belong to the family too.
        read: Serves `Decoder.from_model`. It runs in evaluation mode, without gradients.
        fused: Serves `fuse`: the methods that override the model's own. For a family that can't
            be fused, this is the reason.
        speech_classes: Serves `transduct.speech`: the class in transformers for each `model_type`.
        encoder_arguments: Serves `transduct.speech`: from a processor and the size of a batch,
            what `get_audio_features` takes beside the features and their mask.
    """

    classes: tuple[str, ...]
    read: Callable[[Any], Transducer]
    fused: type[FusedModel] | str
    speech_classes: Mapping[str, str] = field(default_factory=dict)
    encoder_arguments: Callable[[Any, int], dict[str, Any]] = lambda processor, count: {}
