"""Rewrites reduced rows (see `rows.py`) as logits over a tiny vocabulary, with the same loss.

A cell's arcs use only blank, the next label and the durations. All other symbols matter only
through the softmax's denominator, so they can be merged into one symbol whose logit is their
log-sum-exp. Our ordinary CPU loss then computes every variant from these *short* logits, which are
float64. Their columns are the label, the merged others, any big blanks, blank, and any TDT
durations, in that order.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from transduct._loss.keywords import Options
from transduct._loss.tiled.rows import Reducer

_LABEL, _OTHERS = 0, 1
_NOT_A_LABEL = -1


class ShortVocabulary:
    """Converts targets and logits to the short vocabulary, and gradients back."""

    def __init__(self, options: Options, reducer: Reducer) -> None:
        self._given, self._reducer = options, reducer
        self._big_blanks = len(options["big_blank_durations"])
        self._blank = 2 + self._big_blanks
        self.size = self._blank + 1 + len(options["durations"])
        # The short columns that match `Reducer.duration_columns`, in that order.
        self._durations = [*range(self._blank + 1, self.size), *range(self._blank - 1, _OTHERS, -1)]
        # The clamp bounds each of the others, not their sum, so `reduced_gradient` applies it.
        self.options = {**options, "blank": self._blank, "clamp": -1.0}

    def targets(self, targets: NDArray[np.int64]) -> NDArray[np.int64]:
        """The targets in the short vocabulary.

        An invalid label stays invalid, for C++ to report.
        """
        is_token = (targets >= 0) & (targets < self._reducer.tokens)
        is_label = is_token & ~np.isin(targets, self._reducer.duration_columns)
        short = np.where(is_label, _LABEL, _NOT_A_LABEL)
        return np.where(targets == self._reducer.blank, self._blank, short)

    def logits(self, reduced: NDArray[Any], labels: NDArray[np.int32]) -> NDArray[np.float64]:
        """`[N, size]`, from the reduced rows of cells that have these labels."""
        columns = np.empty((self.size, len(reduced)))
        columns[[self._blank, _LABEL, _OTHERS]] = reduced.T[:3]
        columns[self._durations] = reduced.T[4:]
        columns[_LABEL, labels == self._reducer.blank] = -np.inf
        if self._given["fused_log_softmax"]:
            # Subtract the softmax's largest logit. Beside a huge one, such as a finite mask, the
            # logarithm below would be rounded away. Under HAT, blank is not in the softmax.
            softmax = columns[: self._blank + (not self._given["hat"])]
            softmax -= softmax.max(0)
        columns[_OTHERS] += np.log(reduced[:, 3], dtype=np.float64)
        return columns.T

    def reduced_gradient(self, gradient: NDArray[np.float64], others: NDArray[Any]) -> NDArray[Any]:
        """Convert the short logits' `gradient`, which is overwritten, for `Reducer.expand`.

        `others` is `[N, 2]`: columns 2 and 3 of the reduced rows.
        """
        reduced = np.empty((len(gradient), 4 + len(self._durations)), others.dtype)
        reduced[:, 2] = others[:, 0]
        # The others' sum is at least 1, unless they are all -inf and it is 0.
        reduced[:, 3] = gradient[:, _OTHERS] / np.maximum(others[:, 1], 1)
        if (clamp := self._given["clamp"]) > 0:
            tokens = gradient[:, : self._blank + 1]
            tokens.clip(-clamp, clamp, out=tokens)
        reduced[:, 0], reduced[:, 1] = gradient[:, self._blank], gradient[:, _LABEL]
        reduced[:, 4:] = gradient[:, self._durations]
        return reduced
