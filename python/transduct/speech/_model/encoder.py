"""Runs a network's encoder on utterances, in batches of nearly equal lengths."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from transduct.speech._model.checkpoint import Checkpoint

Floats = NDArray[np.float32]

# The seconds of audio in a batch, with its padding. A CPU gains nothing from more, since the
# activations then leave its caches.
_CPU_BATCH_SECONDS, _ACCELERATOR_BATCH_SECONDS = 32, 480
_SHORTEST_SHARE = 0.75  # Of the longest utterance in a batch. This bounds the padding.


def batches_by_length(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Indices, longest first. Only a batch of one, padded to its longest, exceeds the budget."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        longest = lengths[batch[0]] if batch else 0
        if longest * (len(batch) + 1) > budget or lengths[index] < _SHORTEST_SHARE * longest:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


class Encoder:
    """From samples to the frames that the joint takes."""

    def __init__(
        self, checkpoint: Checkpoint, network: Any, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._checkpoint, self._network = checkpoint, network
        self._device, self._dtype = device, dtype
        self._extractor = checkpoint.processor.feature_extractor
        seconds = _CPU_BATCH_SECONDS if device.type == "cpu" else _ACCELERATOR_BATCH_SECONDS
        self._budget = seconds * self._extractor.sampling_rate

    def __call__(self, utterances: Sequence[Floats]) -> list[Floats]:
        encoded: dict[int, Floats] = {}
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for batch in batches_by_length([len(x) for x in utterances], self._budget):
                features = [self._features(utterances[index]) for index in batch]
                encoded.update(zip(batch, self._encode(features), strict=True))
        return [encoded[index] for index in range(len(utterances))]

    def _features(self, samples: Floats) -> torch.Tensor:
        """`[T, mels]`. Features are normalised over time, which takes several of them."""
        factor = self._checkpoint.config.encoder_config.subsampling_factor
        shortfall = max(factor, 2) * self._extractor.hop_length - len(samples)
        samples = np.pad(samples, (0, max(shortfall, 0)))
        rate = self._extractor.sampling_rate
        inputs = self._extractor(samples, sampling_rate=rate, return_tensors="pt")
        features: torch.Tensor = inputs["input_features"][0, : inputs["attention_mask"].sum()]
        return features

    def _encode(self, features: list[torch.Tensor]) -> list[Floats]:
        padded = torch.nn.utils.rnn.pad_sequence(features, batch_first=True)
        lengths = torch.tensor([len(x) for x in features])
        mask = torch.arange(padded.shape[1]) < lengths[:, None]
        output = self._network.get_audio_features(
            input_features=padded.to(self._dtype).to(self._device),
            attention_mask=None if mask.all() else mask.to(self._device),
            **self._checkpoint.family.encoder_arguments(self._checkpoint.processor, len(features)),
        )
        frames = output.pooler_output.cpu().float().numpy()
        if output.attention_mask is None:
            return [x.copy() for x in frames]
        counts = output.attention_mask.cpu().sum(1).tolist()
        return [x[:count].copy() for x, count in zip(frames, counts, strict=True)]
