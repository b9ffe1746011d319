"""The lines of each step, which depend only on the seed and the step, and their tensors."""

import math
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from transduct.speech._audio import read_samples
from transduct.speech._processor import Processor
from transduct.speech._tuning.frames import FrameCache
from transduct.speech._tuning.utterances import Utterance

_SORTED_BATCHES = 8  # Sorting more would save little padding, and make the batches less varied.
# `repeat_rare` adds at most this share of the lines, and this many copies of each.
_NEW_TOKEN_SHARE, _MOST_COPIES = 1 / 8, 3
# The most lines in one forward pass of a rank. A larger batch accumulates gradients.
LINES_AT_ONCE = 8


class BatchesByLength:
    """Endless batches of one size. Each epoch has every line, and repeats a few to fill up."""

    def __init__(self, lines: Sequence[Utterance], size: int, seed: int) -> None:
        self.size, self._lines, self._seed = size, lines, seed
        self._seconds = np.array([x.seconds for x in lines])
        self._per_epoch = math.ceil(len(lines) / size)
        self._epoch, self._batches = -1, np.empty((0, size), int)

    def __getitem__(self, step: int) -> list[Utterance]:
        epoch, place = divmod(step, self._per_epoch)
        if epoch != self._epoch:
            generator = np.random.default_rng([self._seed, epoch])
            order = np.resize(generator.permutation(len(self._lines)), self._per_epoch * self.size)
            pools = np.arange(len(order)) // (_SORTED_BATCHES * self.size)
            order = order[np.lexsort((self._seconds[order], pools))]
            self._epoch, self._batches = epoch, generator.permutation(order.reshape(-1, self.size))
        return [self._lines[index] for index in self._batches[place]]


def repeat_rare(lines: Sequence[Utterance], tokens: Sequence[str]) -> list[Utterance]:
    """Repeats the lines with new tokens, if they are few, since a new token is slow to learn."""
    new = set(tokens)
    rare = [x for x in lines if not new.isdisjoint(unicodedata.normalize("NFC", x.text))]
    copies = min(int(_NEW_TOKEN_SHARE * len(lines)) // max(len(rare), 1), _MOST_COPIES)
    return [*lines, *copies * rare]


def mix(
    training: Sequence[Utterance], kept: Sequence[Utterance], size: int, seed: int
) -> list[BatchesByLength]:
    """The sources of batches: one for `training`, and one for `kept` if there is any.

    A step takes a batch from each. The batch of `kept` has about as much speech as the other, in no
    more lines.
    """
    streams = [BatchesByLength(training, size, seed)]
    if kept:
        usual, usual_kept = (np.mean([x.seconds for x in lines]) for lines in (training, kept))
        count = min(math.ceil(size * usual / usual_kept), size, len(kept))
        streams.append(BatchesByLength(kept, count, seed))
    return streams


@dataclass(frozen=True)
class Collator:
    """Makes the encoder's inputs or, if there is a cache, `frames` and their `attention_mask`."""

    processor: Processor
    cache: FrameCache | None

    def audio_inputs(self, lines: Sequence[Utterance]) -> dict[str, Any]:
        if self.cache is None:
            rate = self.processor.feature_extractor.sampling_rate
            audio = [read_samples(x.audio, rate, x.offset, x.duration) for x in lines]
            return dict(self.processor(audio, sampling_rate=rate))
        frames = [self.cache.frames(x) for x in lines]
        padded = torch.nn.utils.rnn.pad_sequence(frames, batch_first=True)
        mask = torch.arange(padded.shape[1]) < torch.tensor([[len(x)] for x in frames])
        return {"frames": padded, "attention_mask": mask}

    def __call__(self, lines: Sequence[Utterance]) -> dict[str, Any]:
        labels = self.processor(text=[x.text for x in lines])
        return {
            **labels,
            "audio_inputs": self.audio_inputs(lines),
            "places": [x.where for x in lines],
        }


@dataclass(frozen=True)
class Loader:
    """Yields one rank's share of every step, as `parts` micro-batches.

    A thread reads the next micro-batch while one is computed.
    """

    streams: Sequence[BatchesByLength]
    collate: Callable[[Sequence[Utterance]], dict[str, Any]]
    steps: int
    rank: int
    ranks: int
    skipped: int = 0  # The micro-batches that came before the checkpoint.

    @property
    def parts(self) -> int:
        return math.ceil(sum(x.size for x in self.streams) / (self.ranks * LINES_AT_ONCE))

    def __len__(self) -> int:
        return self.steps * self.parts - self.skipped

    def _read(self, call: int) -> dict[str, Any]:
        step, part = divmod(call, self.parts)
        lines = sorted((x for batches in self.streams for x in batches[step]), key=_seconds)
        own = lines[self.rank :: self.ranks]
        start, stop = (len(own) * x // self.parts for x in (part, part + 1))
        return self.collate(own[start:stop])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(self._read, self.skipped)
            for call in range(self.skipped + 1, self.steps * self.parts + 1):
                batch, coming = coming.result(), reader.submit(self._read, call)
                yield batch


def _seconds(line: Utterance) -> float:
    return line.seconds
