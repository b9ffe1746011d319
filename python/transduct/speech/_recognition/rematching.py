"""Corrects the times of aligned words near a place where text and speech differ.

The aligner may put a word on unwritten speech that has the same word, and words that were not said
push their neighbours aside. But people leave out or add whole phrases. So round each mismatch the
written and the heard words are matched again, by an edit distance in which a gap costs more if it
begins or ends outside a pause or within a sentence.
"""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Sequence

from transduct.speech._letters import letters
from transduct.speech._recognition.comparison import find_anchors, is_alike
from transduct.speech._recognition.survey import Survey
from transduct.speech._words import HeardWord

_REACH = 12  # This many anchors on each side of a mismatch may move.
_MOST_PAIRS = 2**17  # A stretch with more pairs of a written and a heard word stays as it is.
# The costs of a substitution, of each word in a gap, of opening a gap, and of a gap's edge that
# lies within a sentence or outside a pause.
_OTHER_WORD, _GAP_WORD, _GAP, _ROUGH_EDGE = 1.0, 0.4, 0.6, 0.3
_ALIKE_WORD = 0.5  # The cost of a word that is spelt a little differently, or in figures.
_MISHEARD = 0.1  # Substituting for a doubtful heard word costs up to this much less.
_MOVED = 0.01  # Between equal choices, a word stays where it is.
_PAUSE_FRAMES = 4  # A gap's edge in a pause this long costs nothing.
# A word takes its partner's times if it is further off than the first of these, or than the second
# if it is a lone word whose partner has other letters.
_NEAR_FRAMES, _FAR_FRAMES = 1, 12
_SENTENCE_END = re.compile(r"[.?!…。\uff1f\uff01]\W*$")
_PAIRED, _ONLY_HEARD, _ONLY_WRITTEN = range(3)

Written = HeardWord | str  # A str is a word that has no times.


def _text(word: Written) -> str:
    return word if isinstance(word, str) else word.text


def ends_sentence(word: str) -> bool:
    return _SENTENCE_END.search(word) is not None


def _one_to_one(
    anchors: Sequence[tuple[int, int]], written: Sequence[Written], heard: Sequence[HeardWord]
) -> Iterator[tuple[int, int]]:
    """The anchors, and between them the pairs of words that stand alone or are alike."""
    yield from anchors
    fixed = [(-1, -1), *anchors, (len(written), len(heard))]
    for (i, j), (next_i, next_j) in itertools.pairwise(fixed):
        if next_i - i == next_j - j:
            for step in range(1, next_i - i):
                if next_i - i == 2 or is_alike(_text(written[i + step]), heard[j + step].text):
                    yield i + step, j + step


def _stretches(
    anchors: Sequence[tuple[int, int]], written: int, heard: int
) -> Iterator[tuple[range, range]]:
    """The ranges of written and of heard words round each place where their counts differ."""
    fixed = [(-1, -1), *anchors, (written, heard)]
    found: list[list[int]] = []
    for k, ((i, j), (next_i, next_j)) in enumerate(itertools.pairwise(fixed)):
        if next_i - i != next_j - j:
            first, last = max(k - _REACH, 0), min(k + 1 + _REACH, len(fixed) - 1)
            if found and first < found[-1][1]:
                first = found.pop()[0]
            found.append([first, last])
    for first, last in found:
        (i, j), (next_i, next_j) = fixed[first], fixed[last]
        yield range(i + 1, next_i), range(j + 1, next_j)


def _match(
    costs: list[list[float]], written_edges: list[float], heard_edges: list[float]
) -> dict[int, int]:
    """Maps the position of each paired written word to that of its heard word (Gotoh's algorithm).

    `costs` has a row for each written word. The edges hold the cost of a gap that begins or ends
    before each word, or after the last.
    """
    rows, columns = len(written_edges), len(heard_edges)
    # Each cell has its best total with no gap open, and the step that led there. `across` and
    # `down` are the best totals within a gap, and `opens` says where such a gap began.
    closed = [[(math.inf, _PAIRED)] * columns for _ in range(rows)]
    opens = [[[False] * columns for _ in range(rows)] for _ in range(3)]
    down = [math.inf] * columns
    for i in range(rows):
        across = math.inf
        for j in range(columns):
            if j > 0:
                new = closed[i][j - 1][0] + _GAP + heard_edges[j - 1] + written_edges[i]
                opens[_ONLY_HEARD][i][j], across = new < across, min(new, across) + _GAP_WORD
            if i > 0:
                new = closed[i - 1][j][0] + _GAP + written_edges[i - 1] + heard_edges[j]
                opens[_ONLY_WRITTEN][i][j], down[j] = new < down[j], min(new, down[j]) + _GAP_WORD
            paired = closed[i - 1][j - 1][0] + costs[i - 1][j - 1] if i and j else math.inf
            closed[i][j] = min(
                (paired if i or j else 0.0, _PAIRED),
                (across + heard_edges[j], _ONLY_HEARD),
                (down[j] + written_edges[i], _ONLY_WRITTEN),
            )
    pairs, i, j = {}, rows - 1, columns - 1
    state = closed[i][j][1]
    while i or j:
        leaves = state == _PAIRED or opens[state][i][j]
        i, j = i - (state != _ONLY_HEARD), j - (state != _ONLY_WRITTEN)
        if state == _PAIRED:
            pairs[i] = j
        if leaves:
            state = closed[i][j][1]
    return pairs


def _is_near(word: Written, other: HeardWord, frames: int) -> bool:
    if isinstance(word, str):
        return False
    return abs(word.start - other.start) <= frames and abs(word.last - other.last) <= frames


def _moved(
    written: Sequence[Written], heard: Sequence[HeardWord], pairs: dict[int, int]
) -> list[Written]:
    """Gives written words the times of their heard partners, where their own are too far off.

    A word that has no partner, and no longer lies between its neighbours, loses its times.
    """
    found = list(written)
    same = {i for i, j in pairs.items() if letters(_text(written[i])) == letters(heard[j].text)}
    for i in same:
        if not _is_near(written[i], heard[pairs[i]], _NEAR_FRAMES):
            found[i] = heard[pairs[i]]._replace(text=_text(written[i]))
    for before, after in itertools.pairwise([-1, *sorted(same), len(written)]):
        earliest = heard[pairs[before]].last if before in same else -math.inf
        latest = heard[pairs[after]].start if after in same else math.inf
        for i in range(before + 1, after):
            if isinstance(word := written[i], str):
                continue
            is_between = earliest - _NEAR_FRAMES <= word.start <= word.last <= latest + _NEAR_FRAMES
            if i in pairs:
                partner = heard[pairs[i]]
                # A lone word is the only one between two exact matches. Figures don't count, since
                # their tokens come after their sound.
                is_lone = after - before == 2 and word.text.isalpha()
                is_apart = word.end <= partner.start or partner.end <= word.start
                if (
                    not is_between
                    or (is_lone and not _is_near(word, partner, _FAR_FRAMES))
                    or (is_apart and is_alike(word.text, partner.text))
                ):
                    found[i] = partner._replace(text=word.text, confidence=word.confidence)
            elif not is_between:
                found[i] = word.text
    return found


def rematch(
    survey: Survey,
    written: Sequence[Written],
    heard: Sequence[HeardWord],
    line_starts: Collection[int],
) -> list[Written]:
    """The written words, with corrected times.

    `line_starts` are the positions of the written words that begin a line or a subtitle. First a
    word that misses its obvious partner in time is moved onto it. Then each stretch round a
    mismatch gets its table of costs, is matched again, and has its words moved.
    """

    def written_edge(i: int) -> float:
        is_smooth = (
            i in (0, len(written)) or i in line_starts or ends_sentence(_text(written[i - 1]))
        )
        return _ROUGH_EDGE * (not is_smooth)

    def heard_edge(j: int) -> float:
        pause = heard[j].start - heard[j - 1].end if 0 < j < len(heard) else math.inf
        return _ROUGH_EDGE * min(max(1 - pause / _PAUSE_FRAMES, 0), 1)

    anchors = find_anchors(survey, written, heard)
    found, anchored = list(written), set(anchors)
    anchored_rows, anchored_columns = {i for i, _ in anchors}, {j for _, j in anchors}
    for i, j in _one_to_one(anchors, written, heard):
        word = written[i]
        # A word whose letter case or punctuation surprises the model may be put in a pause.
        if isinstance(word, HeardWord) and (
            word.end <= heard[j].start or heard[j].end <= word.start
        ):
            found[i] = heard[j]._replace(text=word.text, confidence=word.confidence)
    for rows, columns in _stretches(anchors, len(written), len(heard)):
        if not 0 < len(rows) * len(columns) <= _MOST_PAIRS:
            continue
        keys = [(j, letters(heard[j].text)) for j in columns]
        other = {j: _OTHER_WORD - _MISHEARD * (1 - heard[j].confidence) for j in columns}
        costs = [
            [_MOVED * ((i, j) not in anchored) + other[j] * (key != own) for j, key in keys]
            for i, own in ((i, letters(_text(written[i]))) for i in rows)
        ]
        for (row, i), (column, j) in itertools.product(enumerate(rows), enumerate(columns)):
            # Likeness counts only for an anchor, or for two words of which neither is in one.
            is_stray = i not in anchored_rows and j not in anchored_columns
            if (i, j) in anchored or (is_stray and is_alike(_text(written[i]), heard[j].text)):
                costs[row][column] = min(costs[row][column], _ALIKE_WORD)
        pairs = _match(
            costs,
            [written_edge(i) for i in (*rows, rows.stop)],
            [heard_edge(j) for j in (*columns, columns.stop)],
        )
        own_heard = heard[columns.start : columns.stop]
        found[rows.start : rows.stop] = _moved(found[rows.start : rows.stop], own_heard, pairs)
    return found
