"""Makes training lines of untranscribed speech, whose text is what the starting model hears."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from transduct._runtime.whole_files import write_whole
from transduct.speech._model import SpeechModel
from transduct.speech._recognizer import Recognizer
from transduct.speech._transcript import Transcript
from transduct.speech._tuning.ranks import Ranks
from transduct.speech._tuning.utterances import Utterance, digest_of

_LONGEST_SECONDS = 12
_MARGIN_SECONDS = 0.5  # A line keeps this much of the pause on each side of its words.
_FILES_AT_ONCE = 16

Label = tuple[float, float | None, str]  # Offset, duration (None: to the end) and text.


def cut_at_pauses(transcript: Transcript) -> Iterator[Label]:
    """Cuts a transcript into lines, each ending at the longest pause in its second half.

    A line that holds speech without words is left out.
    """
    words, total = transcript.words, transcript.duration
    first = 0
    while first < len(words):
        stop = first + 1
        while stop < len(words) and words[stop].end - words[first].start <= _LONGEST_SECONDS:
            stop += 1
        if stop < len(words):
            choices = range((first + stop + 1) // 2, stop + 1)
            stop = max(choices, key=lambda i: words[i].start - words[i - 1].end)
        start, end = words[first].start, words[stop - 1].end
        before = (words[first - 1].end + start) / 2 if first else 0.0
        after = (end + words[stop].start) / 2 if stop < len(words) else total
        start, end = max(before, start - _MARGIN_SECONDS), min(after, end + _MARGIN_SECONDS)
        if total <= _LONGEST_SECONDS:
            start, end = 0.0, total
        if not any(x.start < end and start < x.end for x in transcript.missed):
            text = " ".join(x.text for x in words[first:stop])
            yield round(start, 3), round(end - start, 3) if end < total else None, text
        first = stop


def label(
    recordings: Mapping[str, str],
    name: str | os.PathLike[str],
    model: SpeechModel,
    model_digest: str,
    cache: Path,
    ranks: Ranks,
) -> list[Utterance]:
    """Transcribes the recordings into training lines, which are kept in `cache`.

    `recordings` maps each path to the digest of its file. `name` is the starting model's.
    """
    recognizer = Recognizer(name, str(model.device), model.dtype)

    def stored(audio: str) -> Path:
        return (
            cache / "labels" / f"{digest_of([model_digest, model.dtype, recordings[audio]])}.json"
        )

    def labels_of(paths: Sequence[str]) -> list[list[Label]]:
        new = [x for x in paths if not stored(x).exists()]
        for path, heard in zip(new, recognizer.transcribe_all(new) if new else [], strict=True):
            if heard.error is None:  # Otherwise the recognizer has warned.
                content = json.dumps([*cut_at_pauses(heard)]).encode()
                write_whole(stored(path), content, makes_folder=True)
        return [json.loads(x.read_bytes()) if x.exists() else [] for x in map(stored, paths)]

    found = ranks.map("labelling", labels_of, [*recordings], _FILES_AT_ONCE)
    return [
        Utterance(audio, None, audio, offset, duration, text, recordings[audio])
        for audio, labels in zip(recordings, found, strict=True)
        for offset, duration, text in labels
        if not model.speller.missing([text])  # The model heard something that it can't write.
    ]
