"""Gives words their times, from the frames of their tokens."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

MILLISECONDS = 1000  # In a second.
# The space before a number is a token of its own. The model emits it as the number begins, and a
# digit only once the digit has been said. A space that comes more frames than this before the digit
# lies in a pause.
_SPACE_LEAD_FRAMES = 10


class Token(NamedTuple):
    """A token whose times are frames of the recording.

    They have a fraction if the token's piece began within a frame.
    """

    id: int
    frame: float
    duration: int  # At least 1.
    confidence: float
    text: str
    begins_word: bool
    is_spoken: bool  # Whether it has more than punctuation and white space.

    @property
    def end(self) -> float:
        return self.frame + self.duration


class WordTokens(NamedTuple):
    """A word, and the positions of the tokens that time it.

    Punctuation is not among them, since a model may emit it at the far end of a pause.
    """

    text: str
    spoken: list[int]
    follows_space: bool = False  # Whether the token before the spoken ones is only a space.


class HeardWord(NamedTuple):
    """A word whose times are frames of the recording."""

    text: str
    start: float
    last: float  # The frame of its last token.
    duration: int  # The duration of its last token, which is at least 1.
    confidence: float  # The probability of its least likely spoken token.

    @property
    def end(self) -> float:
        return self.last + self.duration


@dataclass
class PlacedWord:
    """A word whose times are whole milliseconds, so that every format writes them exactly."""

    text: str
    start: int
    end: int
    confidence: float


def locate(word: WordTokens, tokens: Sequence[Token]) -> HeardWord:
    """The word with the times and the confidence of its tokens, of which one must be spoken."""
    first, last = word.spoken[0], tokens[word.spoken[-1]]
    if word.follows_space and tokens[first].frame - tokens[first - 1].frame <= _SPACE_LEAD_FRAMES:
        first -= 1
    # The later pieces of a word are likely whatever was said, so a mean would hide doubt.
    confidence = min(tokens[position].confidence for position in word.spoken)
    return HeardWord(word.text, tokens[first].frame, last.frame, last.duration, confidence)


def _place(words: Sequence[HeardWord | str], frame_ms: float) -> list[PlacedWord]:
    """Turns frames into milliseconds.

    A plain str has no times. It gets the frame after the word before it, or else the frame before
    the first timed word.
    """
    first = next((word.start for word in words if isinstance(word, HeardWord)), 0)
    free = max(first - 1, 0)
    placed = []
    for word in words:
        if isinstance(word, HeardWord):
            text, start, end, confidence = word.text, word.start, word.end, word.confidence
            free = end
        else:
            text, start, end, confidence = word, free, free + 1, 0.0
        placed.append(PlacedWord(text, round(start * frame_ms), round(end * frame_ms), confidence))
    return placed


def _separate(words: list[PlacedWord], frame_ms: float, length_ms: int) -> None:
    """Puts the words in order within the recording, each at least a millisecond long.

    Four passes make the starts rise, spread equal starts over their frame, keep the starts a
    millisecond apart, and end each word by the start of the next.
    """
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


def time_words(
    words: Sequence[HeardWord | str], frame_ms: float, length_ms: int
) -> list[PlacedWord]:
    """The words in order, with times that don't overlap.

    Each needs a millisecond, so there may be no more words than the recording's `length_ms`.
    """
    placed = _place(words, frame_ms)
    _separate(placed, frame_ms, length_ms)
    return placed
