"""Reads the cues of SRT and WebVTT with pysubs2. Their old times are of no use, and are dropped."""

import html
import re
from collections.abc import Iterable

from transduct.speech._notices import require
from transduct.speech._written import WrittenCue

_TIME = r"-?\d+:\d[\d:.,]*"
# A word processor may change the arrow and the spaces, and add marks of direction.
_SPACE = r"[ \t\xa0\u200e\u200f\u202a-\u202e]*"
_ARROW = r"(?:[-\u2013\u2014]+ ?>|\u2192)"
# A line of plain text such as "10:30 -> 11:00 lunch" has neither seconds nor the usual arrow.
_NOT_PLAIN = r"(?=-?\d+:\d+[:.,]\d|\S+ ?-->)"
# A line with a cue's two times. The group is the rest of the line: WebVTT's settings.
_TIMING_LINE = re.compile(
    rf"^{_SPACE}{_NOT_PLAIN}{_TIME}{_SPACE}{_ARROW}{_SPACE}{_TIME}(.*)$", re.M
)
_ANY_TIMING = "00:00:00.000 --> 00:00:00.000"  # pysubs2 gets this in place of each such line.
_MOST_TITLE_LINES = 8  # The most lines before the first times of an SRT file.
# pysubs2 takes any line with two times for a cue's start, and \N for a line break. So while it
# parses, two surrogates, which no text has, stand in for the colon and the backslash.
_HIDDEN = str.maketrans(":\\", "\ud800\ud801")
_SHOWN = str.maketrans("\ud800\ud801", ":\\")

# SRT's markup is <i>, <b>, <u>, <s>, <font>, and codes such as {\an8}.
_SRT_TAG = re.compile(r"(< */? *(?:[ibus]|font\b[^<>]*) *>|\{\\[^{}]*\})", re.I)
# WebVTT's is any tag. The text in <rt> only shows how to read a word, and goes with its tag.
_VTT_TAG = re.compile(r"(<rt\b[^<>]*>[^<]*(?:</rt>)?|</?[a-zA-Z][^<>\n]*>)")
_SHARED_TAG = re.compile(r"< *(/?) *([ibu])(?:\.[^<>]*)? *>", re.I)
_VTT_TIME_TAG = re.compile(rf"<{_TIME}>")
_STYLE_OR_REGION = re.compile(r"(STYLE|REGION)[ \t]*\n")
_LINE_BREAK_TAG = re.compile(r"<br */?>", re.I)


def _tidy(text: str) -> str:
    """The text without empty lines, which would end a cue."""
    return "\n".join(line.strip() for line in text.splitlines() if line.strip())


def _cue_texts(text: str, format_name: str) -> list[str]:
    """The text of each cue, with its tags."""
    require("pysubs2")
    import pysubs2

    bodies = _TIMING_LINE.split(text)[2::2]
    # pysubs2 takes a number that ends a cue for the next cue's, so the last cue is given one too.
    regular = "".join(_ANY_TIMING + body.translate(_HIDDEN) for body in bodies) + "\n\n0\n"
    events = pysubs2.SSAFile.from_string(regular, format_=format_name, keep_html_tags=True)
    texts = (event.text.replace(r"\N", "\n").translate(_SHOWN) for event in events)
    return [_tidy(_LINE_BREAK_TAG.sub("\n", x)) for x in texts]


def _with_shared_tags(texts: Iterable[str], tags: list[str]) -> str:
    """Joins the texts with the tags between them.

    Only tags that both SRT and WebVTT have are kept.
    """
    shared = (_SHARED_TAG.fullmatch(tag) for tag in [*tags, ""])
    kept = (f"<{x[1]}{x[2].lower()}>" if x else "" for x in shared)
    return _tidy("".join(text + tag for text, tag in zip(texts, kept, strict=True)))


def is_srt(text: str) -> bool:
    """Whether one of the first lines has a cue's times. Lines must end with \\n."""
    timing = _TIMING_LINE.search(text)
    return timing is not None and _tidy(text[: timing.start()]).count("\n") < _MOST_TITLE_LINES


def has_cues(text: str) -> bool:
    """Whether several lines have a cue's times, wherever they stand."""
    return len(_TIMING_LINE.findall(text)) > 1


def read_srt(text: str) -> list[WrittenCue]:
    """The cues of an SRT file.

    SRT has no escapes, so only the tags that players know are markup.
    """
    cues = []
    for marked in _cue_texts(text, "srt"):
        parts = _SRT_TAG.split(marked)
        vtt = _with_shared_tags((html.escape(x, quote=False) for x in parts[::2]), parts[1::2])
        cues.append(WrittenCue(_tidy("".join(parts[::2])), marked, vtt))
    return cues


def is_vtt(text: str) -> bool:
    """Whether the text has WebVTT's first line, perhaps below a title."""
    return re.search(r"^\s*WEBVTT\b", text[:1000], re.M | re.I) is not None and (
        text.lstrip().startswith("WEBVTT") or is_srt(text)
    )


def read_vtt(text: str) -> tuple[list[WrittenCue], list[str]]:
    """The cues, and the blocks of styles and regions.

    pysubs2 reads WebVTT as if it were SRT, so comments and identifiers are taken out first.
    """
    cues: list[WrittenCue] = []
    header = []
    # A line with only a space in it does not end a cue, and automatic captions begin with one.
    # Such a line does divide blocks if a comment or another cue follows it.
    for block in re.split(r"\n(?:[ \t]*\n)*\n|\n[ \t]+\n(?=NOTE\b|(?:.+\n)?.*-->)", text):
        block = _VTT_TIME_TAG.sub("", block).strip()
        timings = list(_TIMING_LINE.finditer(block))
        if not timings and _STYLE_OR_REGION.match(block):
            header.append(block)
        elif cues and not timings and block and not re.match(r"(NOTE|WEBVTT)\b", block):
            # An empty line inside a cue is against the rules, but what follows it was said too.
            last = cues.pop()
            cues.append(_vtt_cue(f"{last.vtt}\n{block}", last.identifier, last.settings))
        # A single line above the times is the cue's identifier.
        name = block[: timings[0].start()].strip() if timings else ""
        name = "" if "\n" in name or name.upper().startswith("WEBVTT") else name
        for timing, marked in zip(timings, _cue_texts(block, "vtt"), strict=True):
            cues.append(_vtt_cue(marked, name, timing[1].strip()))
            name = ""
    return cues, header


def _vtt_cue(marked: str, identifier: str, settings: str) -> WrittenCue:
    parts = _VTT_TAG.split(marked)
    texts = [html.unescape(x) for x in parts[::2]]
    srt = _with_shared_tags(texts, parts[1::2])
    vtt = _tidy(marked.replace("-->", "--&gt;"))
    return WrittenCue(_tidy("".join(texts)), srt, vtt, identifier, settings)
