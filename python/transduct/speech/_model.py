"""A transducer of transformers, with its feature extractor and its tokenizer."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from transduct._decode.decoder import Decoder
from transduct._models.registry import all_families
from transduct.speech._audio import Samples
from transduct.speech._spelling import Speller

_CLASSES = {kind: x for family in all_families() for kind, x in family.speech_classes.items()}


def _cause(error: Exception) -> str:
    """The first line of a library's message, unless that only introduces the rest."""
    message = str(error).strip() or type(error).__name__
    first_line = message.splitlines()[0].rstrip()
    return message if first_line.endswith(":") else first_line


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    """Hides transformers' progress bars off a terminal, and gives its errors one type and line."""
    bars = transformers.utils.logging
    must_hide = bars.is_progress_bar_enabled() and not sys.stderr.isatty()
    try:
        if must_hide:
            bars.disable_progress_bar()
        yield
    except Exception as error:  # The hub, safetensors and tokenizers each have their own types.
        raise ValueError(f"the model {name} can't be loaded: {_cause(error)}") from error
    finally:
        if must_hide:
            bars.enable_progress_bar()


def _device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {name} can't be used: {_cause(error)}") from error


class SpeechModel:
    """The constructor reads all but the weights, so that text can be checked before they load."""

    def __init__(self, name: str, device: str) -> None:
        self._name = name
        self._device = _device(device)
        self._network: Any = None
        with _loading(name):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            if config.model_type not in _CLASSES:
                raise ValueError(f"it is a {config.model_type}, not a {' or '.join(_CLASSES)}")
            processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
            self.speller = Speller(processor.tokenizer, config.blank_token_id)
        self._class = getattr(transformers, _CLASSES[config.model_type])
        self._extractor = processor.feature_extractor
        self.rate: int = self._extractor.sampling_rate
        self.hop_samples: int = self._extractor.hop_length
        self.frame_samples: int = self.hop_samples * config.encoder_config.subsampling_factor
        self.frame_width: int = config.decoder_hidden_size

    def load_weights(self, beam: int, hotwords: list[list[int]]) -> Decoder:
        """Make `encode` ready, and return the decoder of its frames."""
        with _loading(self._name):
            network, report = self._class.from_pretrained(
                self._name, dtype=torch.float32, output_loading_info=True
            )
            if report["missing_keys"]:  # transformers would leave them random.
                raise ValueError(f"its weights lack {min(report['missing_keys'])}")
        decoder = Decoder.from_model(network, beam, hotwords)
        self._network = network.to(self._device)
        return decoder

    @torch.inference_mode()
    def encode(self, samples: Samples) -> NDArray[np.float32]:
        """`[T, H]`. Frame t begins at sample `t * frame_samples`."""
        # Features are normalised over time, which takes more than one of them.
        samples = np.pad(samples, (0, max(self.frame_samples - len(samples), 0)))
        inputs = self._extractor(samples, sampling_rate=self.rate, return_tensors="pt")
        output = self._network.get_audio_features(**inputs.to(self._device))
        return np.asarray(output.pooler_output[0, : output.attention_mask.sum()].cpu())
