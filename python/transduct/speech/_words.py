"""Words with times, from tokens with frames."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from transduct._decode.hypothesis import Hypothesis

MILLISECONDS = 1000  # In a second.
# A digit has a token of its own for the space before it. That is emitted as the number begins, and
# the digit only once it has been heard. A space that comes any sooner than this is in a pause.
_SPACE_LEAD_FRAMES = 10


class WordTokens(NamedTuple):
    """A word, and the positions of the tokens that time it.

    Punctuation is not among them, since a model may emit it at the far end of a pause.
    """

    text: str
    spoken: list[int]
    follows_space: bool = False  # Whether the token before them shows no character.


class HeardWord(NamedTuple):
    """Its times are frames."""

    text: str
    start: int
    last: int  # The frame of its last token.
    duration: int  # Of that token, and at least 1.
    confidence: float

    @property
    def end(self) -> int:
        return self.last + self.duration

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2


@dataclass
class Word:
    """Its times are whole milliseconds, so that every format writes them exactly."""

    text: str
    start: int
    end: int
    confidence: float


def locate(word: WordTokens, hypothesis: Hypothesis, first_frame: int = 0) -> HeardWord:
    """The word must have a spoken token. The hypothesis's frames count from `first_frame`."""
    first, last = word.spoken[0], word.spoken[-1]
    frames = hypothesis.frames
    if word.follows_space and frames[first] - frames[first - 1] <= _SPACE_LEAD_FRAMES:
        first -= 1
    return HeardWord(
        word.text,
        start=first_frame + frames[first],
        last=first_frame + frames[last],
        duration=max(hypothesis.durations[last], 1),
        # The later pieces of a word are likely whatever was said, so a mean would hide doubt.
        confidence=min(hypothesis.confidences[position] for position in word.spoken),
    )


def _place(words: Sequence[HeardWord | str], frame_ms: float) -> list[Word]:
    """Bare text gets the frame after the word before it, or else the frame before the first."""
    first = next((word.start for word in words if isinstance(word, HeardWord)), 0)
    free = max(first - 1, 0)
    placed = []
    for word in words:
        if isinstance(word, HeardWord):
            text, start, end, confidence = word.text, word.start, word.end, word.confidence
            free = end
        else:
            text, start, end, confidence = word, free, free + 1, 0.0
        placed.append(Word(text, round(start * frame_ms), round(end * frame_ms), confidence))
    return placed


def _separate(words: list[Word], frame_ms: float, length_ms: int) -> None:
    """Put the words in order within the recording, each at least a millisecond long."""
    for later, word in itertools.pairwise(reversed(words)):
        word.start = min(word.start, later.start)
    for start, group in itertools.groupby(words, lambda word: word.start):
        sharing = list(group)  # Words that begin in one frame divide it.
        for index, word in enumerate(sharing):
            word.start = start + int(index * frame_ms / len(sharing))
    for word, later in itertools.pairwise(words):
        later.start = max(later.start, word.start + 1)
    limit = length_ms
    for word in reversed(words):
        word.start = min(word.start, limit - 1)
        word.end = min(max(word.end, word.start + 1), limit)
        limit = word.start


def time_words(words: Sequence[HeardWord | str], frame_ms: float, length_ms: int) -> list[Word]:
    """There must be no more words than the recording has milliseconds."""
    placed = _place(words, frame_ms)
    _separate(placed, frame_ms, length_ms)
    return placed
