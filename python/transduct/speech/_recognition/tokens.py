"""Tokens with their times in a recording, and the voice that they leave without words.

All times here are in encoder frames from the start of the recording, and not in seconds. They have
a fraction where a piece of the recording began within a frame.
"""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from transduct._decode.hypothesis import Hypothesis
from transduct.speech._runs import Mask
from transduct.speech._words import Token

if TYPE_CHECKING:
    from transduct.speech._model import SpeechModel

EARLY_FRAMES = 3  # After silence, a token may come this long before the detector finds its voice.
_REACH_FRAMES = 2  # A token accounts for the voice within this many frames of its own.
# A word is also taken to end at a gap this long, or after this many frames. That holds for any
# text, and is what divides a text without spaces.
_WORD_GAP_FRAMES, _WORD_FRAMES = 4, 16


class TokenReader:
    """Turns a model's hypotheses into `Token`s."""

    def __init__(self, model: "SpeechModel") -> None:
        self._kind = functools.cache(model.speller.kind)

    def __call__(self, hypothesis: Hypothesis, times: Sequence[float]) -> list[Token]:
        """`times` has the time in the recording of each frame that was decoded."""
        fields = hypothesis.tokens, hypothesis.frames, hypothesis.durations, hypothesis.confidences
        return [
            Token(token, float(times[frame]), max(duration, 1), confidence, *self._kind(token))
            for token, frame, duration, confidence in zip(*fields, strict=True)
        ]


def group_words(tokens: Sequence[Token]) -> list[list[Token]]:
    """Runs of tokens that must stay together: words with their punctuation, or short phrases."""
    groups: list[list[Token]] = []
    spoken: list[Token] = []  # The spoken tokens of the last group.
    for token in tokens:
        is_apart = (
            token.is_spoken
            and bool(spoken)
            and (
                token.frame - spoken[-1].end >= _WORD_GAP_FRAMES
                or token.frame - spoken[0].frame >= _WORD_FRAMES
            )
        )
        if not groups or token.begins_word or is_apart:
            groups.append([])
            spoken = []
        groups[-1].append(token)
        spoken += [token] * token.is_spoken
    return groups


def group_times(group: Sequence[Token]) -> tuple[float, float]:
    """The start and the end of a group's spoken tokens, or of all its tokens if none is spoken."""
    timed = [token for token in group if token.is_spoken] or group
    return timed[0].frame, timed[-1].end


def mean_confidence(tokens: Sequence[Token]) -> float:
    """The mean over the spoken tokens, or 0 if there are none."""
    confidences = [token.confidence for token in tokens if token.is_spoken]
    return sum(confidences) / max(len(confidences), 1)


def covered(tokens: Sequence[Token], start: int, stop: int) -> Mask:
    """Whether each frame from `start` to `stop` is near a token other than punctuation."""
    mask = np.zeros(stop - start, np.bool_)
    for token in tokens:
        # The model emits a lone space as a number begins, and each digit only once it is said.
        if token.is_spoken or token.text.isspace():
            first, end = int(token.frame) - _REACH_FRAMES, math.ceil(token.end) + _REACH_FRAMES
            mask[max(first - start, 0) : max(end - start, 0)] = True
    return mask
