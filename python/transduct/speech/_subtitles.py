"""Gives the words of a result their cues: those of a written transcript, or new ones."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Sequence

from transduct.speech._cue_cutting import CUE_MS, cut_into_cues
from transduct.speech._timed import Cue, Word, milliseconds
from transduct.speech._written import WrittenText

# A line that is all in brackets or asterisks, such as "[music]", shares its cue with no other.
_ANNOTATION = re.compile(r"(- ?)?(\[[^\]]*\]|\([^)]*\)|\*[^*]*\*|<[^>]*>)\W*")
_TURN = re.compile(r"[-\u2010-\u2015]|>>")  # This mark opens the line of another speaker.


def _has_letters(word: Word) -> bool:
    return any(character.isalnum() for character in word.text)


def _with_leading_words_moved(line: Sequence[Word], first_said: int) -> list[Word]:
    """Moves a line's opening unsaid words, such as a speaker's name, up to its first said one."""
    said = line[first_said]
    first = max(milliseconds(said.start) - first_said, 0)  # Each keeps a millisecond.
    moved = [
        dataclasses.replace(word, start=(first + i) / 1000, end=(first + i + 1) / 1000)
        for i, word in enumerate(line[:first_said])
    ]
    return [*moved, *line[first_said:]]


def _timed_cues(
    words: Sequence[Word], written: WrittenText, unsaid: Collection[int]
) -> Iterator[Cue | str]:
    """Yields the cues in order.

    A cue that was not said is a str, which `make_cues` gives its times. Unless the written cues are
    kept, lines run together and are cut anew. A line stands alone if at most half of it was said.
    """
    running: list[Word] = []  # The words of the lines that may share a cue.
    for cue, positions in zip(written.cues, written.word_ranges, strict=True):
        line = words[positions.start : positions.stop]
        spoken = [i for i, word in enumerate(line) if _has_letters(word)]
        said = [i for i in spoken if positions[i] not in unsaid]
        if written.keeps_cues:
            yield Cue(line[said[0]].start, line[said[-1]].end, cue.text) if said else cue.text
            continue
        stands_alone = 2 * len(said) <= len(spoken) or _ANNOTATION.fullmatch(cue.text)
        if stands_alone or _TURN.match(cue.text):
            yield from cut_into_cues(running)
            running = []
        if not said:
            yield from (x.text for x in cut_into_cues(line, at_pauses=False))
        elif stands_alone:
            yield from cut_into_cues(_with_leading_words_moved(line, said[0]))
        else:
            running += _with_leading_words_moved(line, said[0])
    yield from cut_into_cues(running)


def make_cues(
    words: Sequence[Word],
    duration: float,
    written: WrittenText | None = None,
    unsaid: Collection[int] = (),
) -> list[Cue]:
    """The cues of the words. If `written` keeps its cues, there is one for each of those.

    Cues that were not said share the pause in which they stand.
    """
    if written is None:
        return cut_into_cues(words)
    cues: list[Cue] = []
    waiting: list[str] = []
    # A made-up last cue at the recording's end closes the last pause.
    for cue in itertools.chain(_timed_cues(words, written, set(unsaid)), [Cue(duration, 0, "")]):
        if isinstance(cue, str):
            waiting.append(cue)
            continue
        free = milliseconds(cues[-1].end) if cues else 0
        length = min((milliseconds(cue.start) - free) // max(len(waiting), 1), CUE_MS)
        for index, text in enumerate(waiting):
            start = free + index * length
            cues.append(Cue(start / 1000, (start + length) / 1000, text))
        cues.append(cue)
        waiting = []
    return cues[:-1]
