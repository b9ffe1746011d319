"""An aligned text as a row of timed words, with the place to cut before each."""

import bisect
import re
from dataclasses import dataclass

from transduct.speech._letters import letters
from transduct.speech._recognition.rematching import ends_sentence
from transduct.speech._recognition.survey import Survey
from transduct.speech._segmenting.pauses import Cut, Pauses
from transduct.speech._timed import Span
from transduct.speech._transcript import Transcript

# A word is read out if it has a letter, a digit or one of these signs.
_SAYABLE = re.compile(r"[^\W_]|[%$£€&+=@§№]")
_SIGNS = ("#", "*")  # Alone, these are said, unless they begin a line as a heading or a bullet.
_LONGEST_SIGN_SECONDS = 1
_OPENING = re.compile(r"[(\[{«“„¿¡]+")


@dataclass
class Item:
    """A word that was said, with the punctuation that stands beside it."""

    text: str
    span: Span
    begins_sentence: bool  # Whether it begins a sentence, or a line of the text.


@dataclass
class Layout:
    """The said words. `cuts` and `unsaid` have an entry before each, and one after the last."""

    items: list[Item]
    cuts: list[Cut]
    unsaid: list[str]  # Text that was not said, and that stands in a pause, or "".

    def text(self, first: int, stop: int) -> str:
        return " ".join(item.text for item in self.items[first:stop])


def _join(*texts: str) -> str:
    return " ".join(filter(None, texts))


def _items(transcript: Transcript, line_starts: set[int]) -> tuple[list[Item], list[str]]:
    """The words that were said, and the text that was not before each and after the last."""
    items: list[Item] = []
    unsaid: list[list[str]] = [[]]
    marks: list[str] = []  # Punctuation that waits to be joined to the next word.
    not_said, begins_sentence = set(transcript.unsaid), True
    for position, word in enumerate(transcript.words):
        begins_sentence |= position in line_starts
        if position in not_said:
            unsaid[-1] += [*marks, word.text]
            marks = []
        elif _SAYABLE.search(word.text) or (
            word.text.rstrip(".,") in _SIGNS and position not in line_starts
        ):
            items.append(
                Item(_join(*marks, word.text), Span(word.start, word.end), begins_sentence)
            )
            # The model can't spell this word, so it gets the time up to the next one.
            if word.confidence == 0:
                later = (x.start for x in transcript.words[position + 1 : position + 2])
                items[-1].span = Span(word.start, next(later, transcript.duration))
            unsaid.append([])
            marks, begins_sentence = [], False
        # The rest is punctuation. It joins the next word if it opens something, and otherwise the
        # text before it.
        elif marks or position in line_starts or _OPENING.fullmatch(word.text):
            marks.append(word.text)
        elif unsaid[-1] or not items:
            unsaid[-1].append(word.text)
        else:
            items[-1].text += f" {word.text}"
        begins_sentence |= ends_sentence(word.text)
    if unsaid[-1] or not items:
        unsaid[-1] += marks
    else:
        items[-1].text = _join(items[-1].text, *marks)
    return items, [" ".join(words) for words in unsaid]


def lay_out(transcript: Transcript, line_starts: list[int], survey: Survey) -> Layout:
    """The layout of an aligned text. `line_starts` are the positions of its lines' first words."""
    items, unsaid = _items(transcript, {0, *line_starts})
    if not items:
        return Layout([], [Cut(0, transcript.duration, 0, True)], unsaid)
    spans = [item.span for item in items]
    starts = [span.start for span in spans]

    def belongs_to_sign(stretch: Span) -> bool:
        """Whether unwritten speech is only the spoken name of a sign such as #."""
        item = items[max(bisect.bisect(starts, (stretch.start + stretch.end) / 2) - 1, 0)]
        is_short = stretch.end - stretch.start <= _LONGEST_SIGN_SECONDS
        return is_short and not letters(item.text)

    unwritten = [x for x in transcript.unwritten if not belongs_to_sign(x)]
    pauses = Pauses(survey, transcript.duration, unwritten)
    cuts = list(map(pauses.cut, [None, *spans], [*spans, None]))
    for position, cut in enumerate(cuts):
        # No pause separates the unsaid text from the next word, so the two are joined.
        if unsaid[position] and not (cut.pause or cut.is_needed):
            items[position].text = _join(unsaid[position], items[position].text)
            unsaid[position] = ""
        elif unsaid[position]:
            cuts[position] = cut._replace(is_needed=True)
    return Layout(items, cuts, unsaid)
