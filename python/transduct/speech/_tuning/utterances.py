"""The lines of a manifest as a run uses them, and the digests that tell whether they changed."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from transduct.speech._manifest import Manifest

_READ_BYTES = 1 << 20


@dataclass(slots=True)
class Utterance:
    """A stretch of a recording with its text.

    The last two fields are set when the audio is read.
    """

    source: str  # The manifest, or the recording itself if the model labelled it.
    number: int | None  # The number of its line in the manifest, if it is from one.
    audio: str
    offset: float  # In seconds.
    duration: float | None  # None means up to the end of the file.
    text: str
    audio_digest: str = ""  # The digest of the whole file's bytes, so copies of a file are equal.
    seconds: float = 0.0  # The length of the audio that was read, which `duration` only limits.

    @property
    def where(self) -> str:
        """The file and the line, to begin a message with."""
        place = f"at {self.offset:g} s" if self.number is None else f"line {self.number}"
        return f"{self.source}, {place}"

    @property
    def audio_key(self) -> tuple[str, float, float | None]:
        """A value that is equal for the same audio, wherever its file lies."""
        return self.audio_digest, self.offset, self.duration


def usable_lines(manifest: Manifest) -> tuple[list[Utterance], list[str]]:
    """The lines without a `problem`, and a message for each of the others."""
    usable, left_out, source = [], [], str(manifest.path)
    for x in manifest:
        if x.problem is None:
            usable.append(Utterance(source, x.number, x.audio, x.offset, x.duration, x.text))
        else:
            left_out.append(f"{manifest.where(x)}: {x.problem}")
    if not usable:
        raise ValueError(f"every line of {source} has a problem, such as {left_out[0]}")
    return usable, left_out


def digest_of(items: Iterable[Any]) -> str:
    """The SHA-256 of values that JSON can hold."""
    digest = hashlib.sha256()
    for item in items:
        digest.update(json.dumps(item, sort_keys=True, default=str).encode() + b"\n")
    return digest.hexdigest()


def digest_of_file(path: str) -> str:
    """The SHA-256 of a file, or of its path if it is unreadable.

    The lines of an unreadable file are left out later.
    """
    digest = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            while block := file.read(_READ_BYTES):
                digest.update(block)
    except OSError:
        return digest_of([path])
    return digest.hexdigest()
