"""Runs a network's encoder on utterances, in batches of equal padded lengths."""

import collections
import contextlib
import ctypes
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from transduct.speech._model.checkpoint import Checkpoint

Floats = NDArray[np.float32]

# The most feature frames, which are 10 ms apart, in a batch. A CPU gains nothing from more, since
# the activations then leave its caches.
_CPU_BATCH_FEATURES, _ACCELERATOR_BATCH_FEATURES = 3200, 48000

# Each utterance is padded to a multiple of this many frames, and shares a batch only with
# utterances of the same padded length. So its result does not depend on the rest of the batch, even
# by rounding, and the libraries, which compile a kernel for each shape, meet few shapes.
_FRAME_MULTIPLE = 8


class Encoder:
    """Turns samples into the frames that the joint takes."""

    def __init__(
        self, checkpoint: Checkpoint, network: Any, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._checkpoint, self._network = checkpoint, network
        self._device, self._dtype = device, dtype
        self._extractor = checkpoint.processor.feature_extractor
        # This many feature frames make one frame of the encoder.
        self._factor: int = checkpoint.config.encoder_config.subsampling_factor
        self._budget = _CPU_BATCH_FEATURES if device.type == "cpu" else _ACCELERATOR_BATCH_FEATURES

    def __call__(self, utterances: Sequence[Floats]) -> list[Floats]:
        encoded: dict[int, Floats] = {}
        with torch.no_grad(), contextlib.ExitStack() as stack:
            for kind in filter(torch.amp.is_autocast_available, {"cpu", self._device.type}):
                stack.enter_context(torch.autocast(kind, enabled=False))
            for length, batch in self._batches(utterances):
                features = [self._features(utterances[index]) for index in batch]
                encoded.update(zip(batch, self._encode(features, length), strict=True))
        # The kernels that oneDNN keeps for each new shape lie between the freed activations, so
        # glibc would hold on to more and more of those pages in the course of a recording.
        ctypes.CDLL(None).malloc_trim(0)
        return [encoded[index] for index in range(len(utterances))]

    def _batches(self, utterances: Sequence[Floats]) -> Iterator[tuple[int, list[int]]]:
        """Yields each batch's padded length and its utterances' indices, longest first."""
        multiple = _FRAME_MULTIPLE * self._factor
        by_length = collections.defaultdict(list)
        for index, samples in enumerate(utterances):
            count = max(len(samples) // self._extractor.hop_length, 1)
            by_length[math.ceil(count / multiple) * multiple].append(index)
        for length, indices in sorted(by_length.items(), reverse=True):
            batches = math.ceil(len(indices) / max(self._budget // length, 1))
            for first in range(batches):
                yield length, indices[first::batches]

    def _features(self, samples: Floats) -> torch.Tensor:
        """`[T, mels]`.

        Very short audio is padded, since normalising over time needs several frames.
        """
        shortfall = self._factor * self._extractor.hop_length - len(samples)
        samples = np.pad(samples, (0, max(shortfall, 0)))
        rate = self._extractor.sampling_rate
        inputs = self._extractor(samples, sampling_rate=rate, return_tensors="pt")
        features: torch.Tensor = inputs["input_features"][0, : inputs["attention_mask"].sum()]
        return features

    def _encode(self, features: list[torch.Tensor], length: int) -> list[Floats]:
        padded = torch.stack([nn.functional.pad(x, (0, 0, 0, length - len(x))) for x in features])
        mask = torch.arange(length) < torch.tensor([[len(x)] for x in features])
        output = self._network.get_audio_features(
            input_features=padded.to(self._dtype).to(self._device),
            attention_mask=mask.to(self._device),
            **self._checkpoint.family.encoder_arguments(self._checkpoint.processor, len(features)),
        )
        rows, counts = output.pooler_output.cpu().float(), output.attention_mask.cpu().sum(1)
        frames = [x[:count].numpy().copy() for x, count in zip(rows, counts, strict=True)]
        if not all(np.isfinite(x).all() for x in frames):
            is_narrow = self._dtype == torch.float16
            cause = "float16 is too narrow for it" if is_narrow else "its weights may be damaged"
            raise ValueError(
                f"the model {self._checkpoint.name} gave numbers that are not finite: "
                + (cause if padded.isfinite().all() else "the samples are too large")
            )
        return frames
