"""Finds, for each row of V logits, its utterance, its next label, and whether it is padding.

The logits may be padded `[B, T, U+1, V]`, packed `[rows, V]`, or pruned `[B, T, width, V]`. The
lengths and labels have not been checked yet, and with `validate=False` never will be. So these
functions stay within bounds for any values, and leave it to the lattice to report bad ones.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class Owners(NamedTuple):
    """Flat arrays with one entry for each row of the logits, padding included."""

    # False for a row of padding.
    is_cell: NDArray[np.bool_]
    utterances: NDArray[np.int32]
    labels: NDArray[np.int32]  # Blank where a row has no label.


def _of_padded(
    shape: Sequence[int], table: Any, frames: Integers, labels: Integers, starts: Integers | None
) -> Owners:
    utterances, times, columns = np.indices(shape, np.int32, sparse=True)
    if starts is not None:
        columns = columns + starts[:, :, None]
    is_cell = (times < frames[utterances]) & (columns >= 0) & (columns <= labels[utterances])
    found = is_cell, utterances, table[utterances, columns.clip(0, table.shape[1] - 1)]
    return Owners(*(np.broadcast_to(x, shape).ravel() for x in found))


def _of_packed(rows: int, table: Any, frames: Integers, labels: Integers) -> Owners:
    widths = labels.clip(0, table.shape[1] - 1) + 1
    sizes = frames.clip(0, rows) * widths
    if sum(sizes.tolist()) != rows:  # The lengths are wrong, so no row counts as a cell.
        nothing = np.zeros(rows, np.int32)
        return Owners(nothing != 0, nothing, nothing)
    utterances = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    columns = (np.arange(rows) - (sizes.cumsum() - sizes)[utterances]) % widths[utterances]
    return Owners(np.ones(rows, np.bool_), utterances, table[utterances, columns])


def owners_of(
    shape: Sequence[int],
    targets: Integers,
    frames: Integers,
    labels: Integers,
    starts: Integers | None,
    blank: int,
) -> Owners:
    """The `Owners` of logits whose shape, without V, is `shape`.

    `frames` and `labels` are the `[B]` lengths, and every entry of `targets` must be in the
    vocabulary. `starts`, for pruned logits, is the label position of each frame's first row.
    """
    # `[B, U+1]`: the next label at each label position, or blank past the last.
    table = np.full((len(targets), targets.shape[1] + 1), blank, np.int32)
    table[:, :-1] = np.where(np.arange(targets.shape[1]) < labels[:, None], targets, blank)
    if len(shape) == 1:
        return _of_packed(shape[0], table, frames, labels)
    return _of_padded(shape, table, frames, labels, starts)
