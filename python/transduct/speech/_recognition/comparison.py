"""Compares an aligned transcript with the words that the model hears without the transcript.

A word that is both written and heard, at the same time, is an anchor. Between two anchors, heard
words that the transcript does not account for are unwritten speech, and written words with no
speech of their own were not said. Where both sides have about as much, they only differ in spelling
or wording.

Times are frames of the recording, and the `Survey` tells which frames have voice. A written word is
a `HeardWord` with the aligner's times and confidence. It is a plain str, without times, if it has
no spoken token: it is a sign or punctuation, or the model can't spell it.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

from transduct.speech._letters import letters
from transduct.speech._numbers import spellings
from transduct.speech._recognition.survey import Survey
from transduct.speech._runs import Mask, runs
from transduct.speech._words import HeardWord

_SAME_WORD_SECONDS = 0.5  # The most by which a word's written and heard starts may differ.
_REACH_SECONDS = 0.24  # A written word accounts for the speech this near to it.
_FIGURES_REACH_SECONDS = 0.8  # Digits and signs are slow to say, so they reach further.
# Between two anchors, unwritten speech is reported from this length on.
_LEAST_UNWRITTEN_SECONDS = 0.4
_JOINED_SECONDS = 2  # Stretches of unwritten speech this close, with no word between, are one.
# Two words are alike if both have this many letters, and this share of them matches.
_LEAST_ALIKE_LETTERS, _LEAST_LIKENESS = 4, 0.6
_LEAST_STEM = 0.75  # A word with an ending added is like its stem, if the stem is this share of it.
_MOST_NUMBER_DIGITS = 4  # A longer number is seldom one word.
# These signs are read out, though the model has no spoken token for them.
_SAID_SIGNS = frozenset("#*&+=@/°§")
# A single brief heard word counts as unwritten speech from the first confidence on, or from the
# second if a pause comes before the word.
_CONFIDENT, _CONFIDENT_APART = 0.8, 0.5
_UNLIKELY = 0.1  # A written word with less confidence than this may not have been said.
_MOST_LETTERS_A_SECOND = 35  # Nobody speaks faster.


class Differences(NamedTuple):
    unwritten: list[tuple[int, int]]  # The first frame of each stretch, and the one after its last.
    unsaid: list[int]  # Positions among the written words.


def is_alike(written: str, heard: str) -> bool:
    """Whether two words are the same number, or differ in only a few of their letters."""
    one, other = sorted((letters(written), letters(heard)))  # Digits sort first.
    if one == other:
        return True
    if one.isdecimal():
        return len(one) <= _MOST_NUMBER_DIGITS and other.isalpha() and other in spellings(int(one))
    # A part of a compound, such as "mail" of "mailbox", does not stand for all of it.
    short, long = sorted((one, other), key=len)
    if len(short) < _LEAST_ALIKE_LETTERS:
        return False
    if short in long:
        return long.startswith(short) and len(short) >= _LEAST_STEM * len(long)
    return SequenceMatcher(None, one, other).ratio() >= _LEAST_LIKENESS


def find_anchors(
    survey: Survey, written: Sequence[HeardWord | str], heard: Sequence[HeardWord]
) -> list[tuple[int, int]]:
    """The position of each anchor among the written words and among the heard ones, in order.

    The search starts from each heard word, since written words that were not said crowd round the
    one that was.
    """
    tolerance = survey.frames(_SAME_WORD_SECONDS)
    timed = sorted((x.start, i, x) for i, x in enumerate(written) if isinstance(x, HeardWord))
    # Anchors keep their order, so only the written words from position `free` on can be paired.
    starts, pairs, free = [start for start, *_ in timed], [], 0
    for j, word in enumerate(heard):
        first = bisect.bisect_left(starts, word.start - tolerance)
        near = timed[first : bisect.bisect_right(starts, word.start + tolerance)]
        same = [(i, x) for _, i, x in near if i >= free and letters(x.text) == letters(word.text)]
        same = same or [
            (i, x)
            for _, i, x in near
            if i >= free
            and x.start < word.end
            and word.start < x.end
            and is_alike(x.text, word.text)
        ]
        if same:
            pairs.append((min((abs(x.start - word.start), i) for i, x in same)[1], j))
            free = pairs[-1][0] + 1
    return pairs


def _frames_of(words: Sequence[HeardWord], start: int, stop: int, reach: int = 0) -> Mask:
    """Whether each frame from `start` to `stop` is within `reach` frames of a word."""
    mask = np.zeros(max(stop - start, 0), np.bool_)
    for word in words:
        first, end = int(word.start) - reach - start, math.ceil(word.end) + reach - start
        mask[max(first, 0) : max(end, 0)] = True
    return mask


def _unsaid(
    survey: Survey, written: dict[int, HeardWord | str], speech: Mask, start: int
) -> list[int]:
    """The positions of the written words between two anchors that `speech` is too short to hold.

    `speech` is a mask of the frames from `start` on. The doubtful words are judged together, by
    their number of letters against the speech that the other words leave.
    """
    doubtful = {
        i: x if isinstance(x, str) else x.text
        for i, x in written.items()
        if isinstance(x, str) or x.confidence < _UNLIKELY
    }
    sure = [x for i, x in written.items() if i not in doubtful and isinstance(x, HeardWord)]
    seconds = (speech & ~_frames_of(sure, start, start + len(speech))).sum() * survey.frame_seconds
    count = sum(len(letters(text)) for text in doubtful.values())
    if count <= _MOST_LETTERS_A_SECOND * seconds:
        return []
    # Amid unsaid words, a common word can be likely from its context alone.
    amid = {
        i: x.text
        for i, x in written.items()
        if min(doubtful) < i < max(doubtful)
        and isinstance(x, HeardWord)
        and not (speech & _frames_of([x], start, start + len(speech))).any()
    }
    return sorted(i for i, text in (doubtful | amid).items() if letters(text))


def _seconds_anywhere(word: HeardWord | str) -> float:
    """The seconds of speech that a written word accounts for, wherever between two anchors.

    Only a sign that is read out, or an unlikely word, counts here, as neither has reliable times.
    """
    if isinstance(word, str):
        return _FIGURES_REACH_SECONDS * bool(_SAID_SIGNS.intersection(word))
    return _FIGURES_REACH_SECONDS * (word.confidence < _UNLIKELY)


def compare(
    survey: Survey,
    written: Sequence[HeardWord | str],
    heard: Sequence[HeardWord],
    missed: Sequence[tuple[int, int]],
) -> Differences:
    """Finds the speech that the transcript lacks, and the written words that were not said.

    `missed` has the stretches of voice in which the model heard no word.
    """
    length, unsaid = len(survey.voice), []
    is_missed, is_unwritten = np.zeros((2, length), np.bool_)
    for first, end in missed:
        is_missed[first:end] = True
    anchors = find_anchors(survey, written, heard)
    # Each turn takes the gap between two anchors. `i` counts written words, and `j` heard ones.
    for (i, j), (next_i, next_j) in itertools.pairwise(
        [(-1, -1), *anchors, (len(written), len(heard))]
    ):
        start = min(int(heard[j].last) + 1, length) if j >= 0 else 0
        stop = max(min(int(heard[next_j].start), length) if next_j < len(heard) else length, start)
        # The written anchor may be longer than the heard one, as "that's" is for "that is".
        anchor = written[i] if i >= 0 else ""
        taken_until = anchor.last if isinstance(anchor, HeardWord) else -1
        unmatched = [x for x in heard[j + 1 : next_j] if letters(x.text) and x.start > taken_until]
        speech = _frames_of(unmatched, start, stop) | is_missed[start:stop]
        between = {k: written[k] for k in range(i + 1, next_i)}
        lacking = _unsaid(survey, between, speech, start)
        unsaid += lacking
        said = [between[k] for k in sorted(between.keys() - set(lacking))]
        if speech.sum() * survey.frame_seconds <= max(map(_seconds_anywhere, said), default=0):
            continue
        # With no said word in the gap, all its speech is unwritten, unless it is brief and unsure.
        # Otherwise only speech beyond the reach of the said words is. If one of those has letters
        # but no times, any of the speech may belong to it, so none is reported.
        if not said:
            after_pause = (
                bool(unmatched) and not survey.speaking[start : int(unmatched[0].start) + 1].all()
            )
            least = _CONFIDENT_APART if after_pause else _CONFIDENT
            if any(x.confidence >= least for x in unmatched) or speech.sum() >= survey.frames(
                _LEAST_UNWRITTEN_SECONDS
            ):
                is_unwritten[start:stop] = speech
        elif all(isinstance(x, HeardWord) or not letters(x) for x in said):
            timed = [x for x in said if isinstance(x, HeardWord)]
            is_slow = any(not letters(x if isinstance(x, str) else x.text).isalpha() for x in said)
            reach = survey.frames(_FIGURES_REACH_SECONDS if is_slow else _REACH_SECONDS)
            taken = _frames_of(timed, start, stop, reach)
            for first, end in runs(~taken):
                if speech[first:end].sum() >= survey.frames(_LEAST_UNWRITTEN_SECONDS):
                    is_unwritten[start + first : start + end] = speech[first:end]
    is_said = np.ones(len(written), np.bool_)
    is_said[unsaid] = False
    said_words = [x for x in itertools.compress(written, is_said) if isinstance(x, HeardWord)]
    return Differences(_stretches(survey, is_unwritten, said_words), unsaid)


def _stretches(
    survey: Survey, is_unwritten: Mask, said: Sequence[HeardWord]
) -> list[tuple[int, int]]:
    """The runs of unwritten frames. Near ones are joined, unless a said word lies between them."""
    starts = sorted(word.start for word in said)
    found: list[tuple[int, int]] = []
    for first, end in runs(is_unwritten):
        if (
            found
            and first - found[-1][1] <= survey.frames(_JOINED_SECONDS)
            and bisect.bisect_left(starts, found[-1][1]) == bisect.bisect_left(starts, first)
        ):
            found[-1] = found[-1][0], end
        else:
            found.append((first, end))
    return found
