"""Makes the lines of a manifest from an aligned text.

The text is divided at every clear pause into phrases, and each phrase is checked as `check` does a
line. So a mismatch costs only the words between the two pauses round it. The phrases that pass are
joined into lines, and each of the others is a line with a problem.
"""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from transduct.speech._checking.model_output import ModelOutput
from transduct.speech._segmenting.layout import Layout
from transduct.speech._segmenting.packing import choose_cuts
from transduct.speech._segmenting.pauses import CLEAR_PAUSE
from transduct.speech._timed import milliseconds

if TYPE_CHECKING:
    from transduct.speech._checking.text_checker import TextChecker

_SHORTEST_MS = 10  # Even an unsaid line lasts this long, since a duration of 0 is no limit.
# Alignment puts a short phrase that was not said on whatever speech fits it best, and dropping a
# short phrase loses little. So such a phrase is checked more strictly.
_FEW_WORDS, _STRICTER = 2, 2.5
_CHANCE_WORDS = 3  # Amid text that does not match the speech, this many words may match by chance.


class Segment(NamedTuple):
    start_ms: int
    end_ms: int
    text: str
    problem: str | None


class _Phrase(NamedTuple):
    first: int  # `first` and `stop` are positions among the layout's items.
    stop: int
    problem: str | None


class Cutter:
    """Cuts one recording, which lasts `duration`, into lines of at most `seconds`."""

    def __init__(
        self,
        layout: Layout,
        model_output: ModelOutput,
        checker: "TextChecker",
        duration: float,
        seconds: float,
    ) -> None:
        self._layout, self._model_output, self._checker = layout, model_output, checker
        self._length_ms, self._seconds = milliseconds(duration), seconds

    def segments(self) -> Iterator[Segment]:
        """The lines in order. Together they have every word of the text."""
        for first, stop, problem in self._flag_chance_matches(self._joined(self._phrases())):
            yield from self._unsaid(first)
            yield from self._packed(first, stop, problem)
        yield from self._unsaid(len(self._layout.items))

    def _problem(self, first: int, stop: int) -> str | None:
        opening, closing = self._layout.cuts[first], self._layout.cuts[stop]
        model_output = self._model_output.between(opening.start, closing.end)
        strictness = _STRICTER if stop - first <= _FEW_WORDS else 1
        if problem := self._checker(
            self._layout.text(first, stop), model_output, strictness
        ).problem:
            return problem
        if opening.speech_before_start or closing.speech_after_end:
            seconds = opening.start if opening.speech_before_start else closing.end
            return f"no pause parts it from speech that the text lacks, at {seconds:.1f} s"
        return None

    def _phrases(self) -> list[_Phrase]:
        """Checks each phrase. Two that fail alone become one if they pass together."""
        cuts = self._layout.cuts
        edges = [i for i, cut in enumerate(cuts) if cut.is_needed or cut.pause >= CLEAR_PAUSE]
        found: list[_Phrase] = []
        for first, stop in itertools.pairwise(edges):
            phrase = _Phrase(first, stop, self._problem(first, stop))
            if phrase.problem and found and found[-1].problem and not cuts[first].is_needed:
                # A word may have been placed on the wrong side of the pause between the two.
                begin = found[-1].first
                fits = cuts[stop].end - cuts[begin].start <= self._seconds
                if fits and not self._problem(begin, stop):
                    cuts[first] = cuts[first]._replace(pause=0)
                    phrase = _Phrase(found.pop().first, stop, None)
            found.append(phrase)
        return found

    def _joined(self, phrases: list[_Phrase]) -> list[_Phrase]:
        """Joins neighbouring phrases that have no problem."""
        found: list[_Phrase] = []
        for phrase in phrases:
            is_apart = self._layout.cuts[phrase.first].is_needed or phrase.problem
            if found and not (is_apart or found[-1].problem):
                phrase = phrase._replace(first=found.pop().first)
            found.append(phrase)
        return found

    def _flag_chance_matches(self, phrases: list[_Phrase]) -> Iterator[_Phrase]:
        """Gives a problem to a phrase of a few words if the text on each side of it has one."""
        unsaid = self._layout.unsaid
        problems = [None, *(x.problem is not None for x in phrases), None]  # None is an end.
        for phrase, before, after in zip(phrases, problems, problems[2:], strict=False):
            sides = bool(unsaid[phrase.first]) or before, bool(unsaid[phrase.stop]) or after
            is_amid = True in sides and False not in sides
            if is_amid and phrase.stop - phrase.first <= _CHANCE_WORDS and not phrase.problem:
                phrase = phrase._replace(problem="the text round it does not match the speech")
            yield phrase

    def _packed(self, first: int, stop: int, problem: str | None) -> Iterator[Segment]:
        """Cuts the words from `first` to `stop` into lines that are short enough."""
        cuts, items = self._layout.cuts[first : stop + 1], self._layout.items[first:stop]
        ends_sentence = [*(item.begins_sentence for item in items), True]
        # Rounding both ends may add a millisecond.
        for a, b in itertools.pairwise(choose_cuts(cuts, ends_sentence, self._seconds - 0.001)):
            own, start, end = problem, cuts[a].start, cuts[b].end
            if end - start > self._seconds:
                own = own or f"its one word, with its pauses, lasts over {self._seconds:g} s"
            yield self._segment(start, end, self._layout.text(first + a, first + b), own)

    def _unsaid(self, position: int) -> Iterator[Segment]:
        """The line, if any, for text before word `position` that was not said."""
        cut, text = self._layout.cuts[position], self._layout.unsaid[position]
        if text:
            problem = f"this text is not said where it stands, at {cut.end:.1f} s"
            yield self._segment(cut.end, cut.start, text, problem)

    def _segment(self, start: float, end: float, text: str, problem: str | None) -> Segment:
        """A line that is clamped to the recording, and is neither empty nor too long."""
        start_ms = max(min(milliseconds(start), self._length_ms - _SHORTEST_MS), 0)
        end_ms = min(max(milliseconds(end), start_ms + _SHORTEST_MS), self._length_ms)
        return Segment(start_ms, min(end_ms, start_ms + int(1000 * self._seconds)), text, problem)
