"""Chooses the lines that are held out, so that training sees neither their audio nor their text."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from transduct.speech._tuning.utterances import Utterance
from transduct.speech._word_error import normalize

_SHARE = 0.1
_MOST_LINES = 1000
_TOLERATED_OVERLAP = 0.25  # In seconds. Neighbouring lines may share the pause between them.

Link = tuple[int, int]


def shared_audio(lines: Sequence[Utterance]) -> Iterator[Link]:
    """Pairs of indices that connect all the lines whose audio overlaps."""
    reach, reaching = 0.0, None  # The latest end in this recording so far, and its line.
    for index in sorted(range(len(lines)), key=lambda i: (lines[i].audio_digest, lines[i].offset)):
        line = lines[index]
        if reaching is not None and lines[reaching].audio_digest != line.audio_digest:
            reaching = None
        overlap = min(_TOLERATED_OVERLAP, line.seconds / 2)
        if reaching is not None and line.offset + overlap < reach:
            yield reaching, index
        if reaching is None or line.offset + line.seconds > reach:
            reach, reaching = line.offset + line.seconds, index


def _shared_text(texts: Sequence[str]) -> Iterator[Link]:
    """Pairs of indices that connect each text with its first occurrence."""
    first: dict[str, int] = {}
    return ((first.setdefault(text, index), index) for index, text in enumerate(texts))


def _groups(count: int, links: Iterable[Link]) -> list[list[int]]:
    """The groups of indices below `count` that the links connect."""
    from scipy.sparse import coo_array, csgraph

    ends = np.array([*links], int).reshape(-1, 2).T
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(count, count))
    groups = defaultdict(list)
    for index, label in enumerate(csgraph.connected_components(graph, directed=False)[1]):
        groups[label].append(index)
    return list(groups.values())


def hold_out(lines: Sequence[Utterance], seed: int) -> tuple[list[Utterance], list[Utterance]]:
    """The lines to train on, and about a tenth to hold out.

    Lines with the same audio stay on one side. So do lines with the same words, unless the manifest
    has only a few texts, each said many times: training needs every one of those.
    """
    texts = [normalize(x.text) for x in lines]
    wanted = min(math.ceil(_SHARE * len(lines)), _MOST_LINES)
    same_audio = list(shared_audio(lines))
    # The first attempt that finds enough lines wins. Each has the links that keep lines together,
    # and the size of the largest group that may be held out, lest one group fill the whole set.
    attempts = (
        ([*same_audio, *_shared_text(texts)], max(wanted // 4, 1)),
        (same_audio, wanted),
        (same_audio, len(lines) // 2),
    )
    for links, largest in attempts:
        groups, held = _groups(len(lines), links), set[int]()
        for index in np.random.default_rng(seed).permutation(len(groups)):
            group = groups[index]
            if len(held) < wanted and len(group) <= largest and any(texts[i] for i in group):
                held.update(group)
        if len(held) >= wanted:
            break
    if not 0 < len(held) < len(lines):
        raise ValueError(
            f"{lines[0].source} has too few different lines with words to hold some out: "
            "add more, or give --dev"
        )
    return [x for i, x in enumerate(lines) if i not in held], [lines[i] for i in sorted(held)]
