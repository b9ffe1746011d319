"""A transcript that someone wrote: its words, and the lines or subtitles that they stand in."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class WrittenCue(NamedTuple):
    """A line of plain text, or a subtitle. Each of its texts may have line breaks."""

    text: str  # With no markup.
    srt: str | None = None  # With the markup that each format can hold, if it has any.
    vtt: str | None = None
    identifier: str = ""  # The identifier and the settings are WebVTT's.
    settings: str = ""


@dataclass(frozen=True)
class WrittenText:
    """A transcript. `words` are the words of the cues' plain texts, split at white space."""

    words: list[str]
    cues: list[WrittenCue]
    keeps_cues: bool  # If false, the cues are only lines of text, and subtitles are cut anew.
    vtt_header: list[str]  # WebVTT's blocks of styles and regions.
    path: Path | None = None  # None if the text was given as a str.

    @property
    def word_ranges(self) -> list[range]:
        """For each cue, the positions of its words in `words`."""
        ranges, first = [], 0
        for cue in self.cues:
            ranges.append(range(first, first := first + len(cue.text.split())))
        return ranges
