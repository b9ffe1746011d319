"""Draws words and their confidence over the signal, in rows of ten seconds or more."""

import io
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from numpy.typing import NDArray

from transduct.speech._timed import Word, milliseconds
from transduct.speech._words import MILLISECONDS

_ROW_SECONDS = 10
_MOST_ROWS = 60  # A longer recording gets longer rows.
_WIDTH_INCHES = 14
_ROW_INCHES = 1.2
_MARGIN_INCHES = 1.4  # For the title, the time axis and the colour bar.
_FONT_POINTS = 9
_ROW_CHARACTERS = 170  # About as many as fit across a row.
_ROW_POINTS = 1400  # The most points in a row's outline of the signal.
# Heights within a row, which runs from 0 down to 1.
_LABEL_LINES = (0.3, 0.17)
_SIGNAL_MIDDLE = 0.66
_SIGNAL_REACH = 0.3  # How far the loudest sound extends on each side of the middle.


class _Row(NamedTuple):
    number: int
    start: int  # In milliseconds.
    length: int

    def seconds(self, time_ms: Any) -> Any:
        """The place of a time along the row."""
        return (time_ms - self.start) / MILLISECONDS


def _rows(total_ms: int) -> list[_Row]:
    shortest = _ROW_SECONDS * MILLISECONDS
    length = min(shortest * math.ceil(total_ms / (shortest * _MOST_ROWS)), total_ms)
    return [_Row(i, start, length) for i, start in enumerate(range(0, total_ms, length))]


def _draw_signal(axes: Any, row: _Row, all_powers: NDArray[np.float32], hop_ms: float) -> None:
    """Draws one row of the signal. `all_powers` covers the whole recording, and peaks at 1."""
    first, stop = (math.ceil(ms / hop_ms) for ms in (row.start, row.start + row.length))
    powers = all_powers[first:stop]
    if len(powers) == 0:
        return
    hops = np.arange(0, len(powers), math.ceil((stop - first + 1) / _ROW_POINTS))
    reach = _SIGNAL_REACH * np.sqrt(np.maximum.reduceat(powers, hops))
    seconds = row.seconds((first + hops + 0.5) * hop_ms)
    middle = row.number + _SIGNAL_MIDDLE
    axes.fill_between(seconds, middle - reach, middle + reach, color="0.15", linewidth=0.4)


def _box(word: Word, row: _Row) -> list[tuple[float, float]]:
    left, right = (row.seconds(milliseconds(x)) for x in (word.start, word.end))
    top, bottom = (row.number + _SIGNAL_MIDDLE + x for x in (-_SIGNAL_REACH, _SIGNAL_REACH))
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def _labels(words: list[Word], row: _Row) -> Iterator[tuple[float, float, str]]:
    """Puts each word on the first line of text that has room.

    Yields each word's x, y and text. A word that fits on no line is left out.
    """
    free_from = dict.fromkeys(_LABEL_LINES, row.start)
    for word in words:
        width = (len(word.text) + 1) * row.length // _ROW_CHARACTERS
        start = min(milliseconds(word.start), row.start + row.length - width)
        line = next((line for line, free in free_from.items() if free <= start), None)
        if line is not None:
            free_from[line] = start + width
            yield row.seconds(start), row.number + line, word.text


def draw(
    words: list[Word],
    duration: float,
    powers: NDArray[np.float32] | None,
    title: str,
    file_format: str,
) -> bytes:
    """The content of a png, svg or pdf file. `powers` span the recording evenly."""
    total_ms = max(milliseconds(duration), 1)
    rows = _rows(total_ms)
    row_ms = rows[0].length
    height = _MARGIN_INCHES + _ROW_INCHES * len(rows)
    figure = Figure(figsize=(_WIDTH_INCHES, height), layout="constrained")
    axes = figure.subplots()
    boxes = [
        (_box(word, row), word.confidence)
        for word in words
        for row in rows[
            milliseconds(word.start) // row_ms : math.ceil(milliseconds(word.end) / row_ms)
        ]
    ]
    shades = PolyCollection([box for box, _ in boxes], cmap=colormaps["RdYlBu"], alpha=0.6)
    shades.set(array=[confidence for _, confidence in boxes], clim=(0, 1), edgecolor="white")
    axes.add_collection(shades)
    powers = np.zeros(1, np.float32) if powers is None else powers
    for row in rows:
        _draw_signal(axes, row, powers, total_ms / len(powers))
        own = [word for word in words if milliseconds(word.start) // row.length == row.number]
        for x, y, text in _labels(own, row):
            axes.text(x, y, text, fontsize=_FONT_POINTS, parse_math=False, in_layout=False)
    starts = [divmod(row.start // MILLISECONDS, 60) for row in rows]
    axes.set_yticks(
        [row.number + _SIGNAL_MIDDLE for row in rows],
        [f"{minutes}:{seconds:02}" for minutes, seconds in starts],
    )
    axes.set(xlim=(0, row_ms / MILLISECONDS), ylim=(len(rows), 0))
    axes.set_xlabel("seconds from the start of the row")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, loc="left", parse_math=False)
    figure.colorbar(shades, ax=axes, label="confidence", location="top", shrink=0.3, pad=0)
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(picture, format=file_format)
    return picture.getvalue()
