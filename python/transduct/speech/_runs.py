"""Runs and neighbourhoods in arrays over time."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Mask = NDArray[np.bool_]


def runs(mask: Mask) -> list[tuple[int, int]]:
    """The start and stop of each stretch that is true."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def around(values: NDArray[np.float32], margin: int) -> NDArray[np.float32]:
    """For each position, a row of the values within `margin` positions of it."""
    return sliding_window_view(np.pad(values, margin, "edge"), 2 * margin + 1)


def widened(mask: Mask, margin: int) -> Mask:
    """Whether each position is within `margin` positions of a true one."""
    counts = np.cumsum(np.pad(mask, (margin + 1, margin)))
    return counts[2 * margin + 1 :] > counts[: len(mask)]
