"""Cuts a recording into overlapping windows, whose frames join into those of the whole."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from transduct.speech._audio import Samples

# Of the part of a window whose frames are kept. Models are trained on utterances of this length.
_SHORTEST_SECONDS = 20
_LONGEST_SECONDS = 28
_CONTEXT_SECONDS = 3.2  # Heard on each side of that part.
_QUIET_FRAMES = 4  # A seam is in the middle of this many.


class Window(NamedTuple):
    """Its samples begin with a frame of the recording, so its frames are the recording's too."""

    samples: Samples
    kept: slice  # Of its frames. The others are context.


def _quietest_boundary(samples: Samples, frame_samples: int) -> int:
    """Of the boundaries between these frames, the one with the least energy round it."""
    energies = samples.reshape(-1, frame_samples).var(1)
    return int(sliding_window_view(energies, _QUIET_FRAMES).sum(1).argmin()) + _QUIET_FRAMES // 2


def cut_windows(blocks: Iterable[Samples], rate: int, frame_samples: int) -> Iterator[Window]:
    """Each frame is kept by exactly one window. The seams lie in pauses, where there are any."""
    shortest, longest, context = (
        round(seconds * rate / frame_samples)
        for seconds in (_SHORTEST_SECONDS, _LONGEST_SECONDS, _CONTEXT_SECONDS)
    )
    held = np.empty(0, np.float32)
    first = 0  # The first frame of `held` that no window has kept.
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) > (first + longest + context) * frame_samples:
            choices = held[(first + shortest) * frame_samples : (first + longest) * frame_samples]
            seam = first + shortest + _quietest_boundary(choices, frame_samples)
            yield Window(held[: (seam + context) * frame_samples], slice(first, seam))
            held, first = held[(seam - context) * frame_samples :], context
    yield Window(held, slice(first, None))
