"""A transducer of transformers, with its feature extractor and its tokenizer."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from transduct._decode.decoder import Decoder
from transduct._models.family import Transducer
from transduct._models.registry import read_model
from transduct.speech._model.checkpoint import Checkpoint, cause_of, loading
from transduct.speech._model.encoder import Encoder, Floats
from transduct.speech._model.precision import choose_precision, dtype_name
from transduct.speech._model.preparation import inference_network
from transduct.speech._spelling import Speller


def _device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {name} can't be used: {cause_of(error)}") from error


class SpeechModel:
    """A model whose weights load at first use, so that the inputs can be checked before that."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
    ) -> None:
        self.device = _device(device)
        dtype = dtype_name(dtype, self.device)
        self._checkpoint = Checkpoint(name)
        self.config, self.processor = self._checkpoint.config, self._checkpoint.processor
        self._precision = choose_precision(dtype, self.device, self.config.encoder_config)
        self.dtype = self._precision.name
        with loading(self._checkpoint.name):
            self.speller = Speller(self.processor.tokenizer, self.config.blank_token_id)
        self.rate: int = self.processor.feature_extractor.sampling_rate
        self.hop_samples: int = self.processor.feature_extractor.hop_length
        self.frame_samples: int = self.hop_samples * self.config.encoder_config.subsampling_factor
        self.frame_width: int = self.config.decoder_hidden_size

    @cached_property
    def network(self) -> Any:
        """The network, loaded at first use. Its `decoder` and `joint` are float32, on the CPU."""
        return inference_network(self._checkpoint, self.device, self._precision)

    @cached_property
    def transducer(self) -> Transducer:
        """The predictor and the output layer in float32, with the blank and the durations."""
        return read_model(self.network)

    def decoder(
        self, beam: int = 1, hotwords: Sequence[Sequence[int]] = (), suppressed: Iterable[int] = ()
    ) -> Decoder:
        """The decoder of `encode`'s frames. It never emits the `suppressed` tokens."""
        parts = self.transducer
        bias = torch.zeros(len(parts.weight)) if parts.bias is None else parts.bias.clone()
        bias[[x for x in suppressed if x != parts.blank]] = -torch.inf
        arguments = {
            name: x for name, x in vars(replace(parts, bias=bias)).items() if x is not None
        }
        return Decoder(beam=beam, hotwords=list(hotwords), **arguments)

    def encode(self, utterances: Sequence[Floats]) -> list[Floats]:
        """The `[T, H]` frames of each utterance. They do not depend on the other utterances.

        Frame t begins at sample `t * frame_samples`. There is at least one frame, and at most one
        more than the samples fill.
        """
        dtype = self._precision.activations
        return Encoder(self._checkpoint, self.network, self.device, dtype)(utterances)
