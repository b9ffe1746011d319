"""Chooses the cuts that keep lines short enough, in the best pauses."""

import collections
from collections.abc import Sequence

from transduct.speech._segmenting.pauses import CLEAR_PAUSE, Cut

_LONG_PAUSE = 0.3  # In seconds. A longer pause is no better for a cut.
# What a cut costs, in the sum of all that apply. A cut between words that run together is the last
# resort.
_IN_NO_PAUSE, _IN_SHORT_PAUSE, _IN_CLEAR_PAUSE, _IN_SENTENCE = 1e4, 100, 2, 3


def _cost(cut: Cut, ends_sentence: bool) -> float:
    return (
        1
        + _IN_NO_PAUSE * (cut.pause == 0)
        + _IN_SHORT_PAUSE * (cut.pause < CLEAR_PAUSE)
        + _IN_CLEAR_PAUSE * max(1 - cut.pause / _LONG_PAUSE, 0)
        + _IN_SENTENCE * (not ends_sentence)
    )


def choose_cuts(cuts: Sequence[Cut], ends_sentence: Sequence[bool], seconds: float) -> list[int]:
    """The positions of the cheapest cuts that leave no line longer than `seconds`.

    `cuts` has the place before each word, and that after the last. A line lasts from one cut's
    `start` to the next chosen cut's `end`. The first and the last cut are always chosen. Only a
    line of one word can be too long.
    """
    # For each cut: the least cost of the cuts up to it, and the one that is then chosen before it.
    totals, previous = [0.0], [0]
    # The cuts that may precede the next one, in order of rising total.
    candidates = collections.deque([0])
    for position in range(1, len(cuts)):
        while len(candidates) > 1 and cuts[position].end - cuts[candidates[0]].start > seconds:
            candidates.popleft()
        previous.append(candidates[0])
        totals.append(totals[candidates[0]] + _cost(cuts[position], ends_sentence[position]))
        while candidates and totals[candidates[-1]] > totals[-1]:
            candidates.pop()
        candidates.append(position)
    chosen = [len(cuts) - 1]
    while chosen[-1] > 0:
        chosen.append(previous[chosen[-1]])
    return chosen[::-1]
