"""The workloads: the shapes of the batches that are timed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

BLANK = 0

# Encoder frames and BPE-500 label counts of 30 LibriSpeech train-clean-100 utterances (Panayotov
# et al., CC BY 4.0), as measured by csukuangfj/transducer-loss-benchmarking (Apache-2.0).
_LIBRISPEECH = (
    (433, 101), (288, 73), (325, 92), (342, 83), (381, 77), (360, 73), (419, 73), (396, 77),
    (323, 59), (133, 32), (320, 70), (326, 87), (361, 72), (312, 76), (354, 80), (282, 67),
    (370, 76), (393, 89), (335, 93), (354, 93), (236, 32), (185, 53), (336, 82), (283, 78),
    (347, 67), (76, 18), (327, 70), (54, 18), (80, 19), (437, 64),
)  # fmt: skip


@dataclass(frozen=True)
class Workload:
    """The (frames, labels) of each utterance, and the vocabulary."""

    name: str
    shapes: tuple[tuple[int, int], ...]
    symbols: int
    activation: str = "tanh"  # The joiner's activation.
    hidden: int | None = None  # The joiner's width. If set, the joiner is always timed too.
    dtype: str = "float32"

    @property
    def cells(self) -> int:
        """The rows of packed logits."""
        return self.first_row(len(self.shapes))

    def first_row(self, utterance: int) -> int:
        """Where an utterance starts in packed logits."""
        return sum(frames * (labels + 1) for frames, labels in self.shapes[:utterance])

    @property
    def padded_shape(self) -> tuple[int, int, int, int]:
        """[B, T, U+1, V]."""
        frames, labels = map(max, zip(*self.shapes, strict=True))
        return len(self.shapes), frames, labels + 1, self.symbols

    @cached_property
    def integers(self) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
        """Random targets, and the two lengths."""
        batch, _, columns, _ = self.padded_shape
        targets = np.random.default_rng(1).integers(1, self.symbols, (batch, columns - 1), np.int32)
        frames, labels = (np.array(axis, np.int32) for axis in zip(*self.shapes, strict=True))
        return targets, frames, labels

    def logits(self) -> NDArray[np.float32]:
        """Packed standard normal logits, the same each time."""
        return np.random.default_rng(0).standard_normal((self.cells, self.symbols), np.float32)


# Run first, so that loading code is counted in nobody's time or memory.
WARM_UP = Workload("warm-up", ((100, 20),), 100)

# Real speech through a real model, whose values parakeet.py makes. It is timed only with its
# joiner.
PARAKEET8 = Workload(
    "parakeet8",
    ((379, 145), (390, 150), (318, 133), (275, 104), (271, 90), (225, 92), (205, 75), (190, 77)),
    8198,
)

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("libri8", _LIBRISPEECH[:8], 500),
        Workload("libri30", _LIBRISPEECH, 500),
        Workload("chars", ((150, 40),) * 32, 28),
        Workload("wide", ((150, 20),) * 8, 5000),
        PARAKEET8,
        # As many cells as the middle size that the Flash RNN-T paper times, with its joiner.
        Workload("flash", ((250, 71),) * 128, 1024, "relu", 640, "float16"),
    )
}
