"""One line of a manifest: a JSON object that names a stretch of audio and gives its text."""

import json
import os
import reprlib
import sys
from typing import Any, NamedTuple

_BYTE_ORDER_MARK = "\ufeff"
_decode_json = json.JSONDecoder().raw_decode


class Line(NamedTuple):
    """A line of a manifest. `fields` is its JSON object, from which the rest is read."""

    number: int  # The line's number in the file, from 1.
    audio: str  # An absolute path.
    text: str
    offset: float  # In seconds, like `duration`.
    duration: float | None  # None means up to the end of the file.
    problem: str | None  # Why the line should not be trained on, or None if it may be.
    fields: dict[str, Any]

    def fields_for(self, folder: str | None) -> dict[str, Any]:
        """The fields, with an audio path that is valid from `folder` (None: from anywhere)."""
        key = _key_of(self.fields, "audio_filepath", "audio_filename")
        return self.fields | {key: audio_name(self.fields[key], self.audio, folder)}


def audio_name(name: str, audio: str, folder: str | None) -> str:
    """`name` if that leads to `audio` from `folder`, and otherwise the absolute path `audio`."""
    if os.path.isabs(name):
        return name
    leads_there = folder is not None and (
        os.path.realpath(os.path.join(folder, name)) == os.path.realpath(audio)
    )
    return name if leads_there else audio


def _key_of(fields: dict[str, Any], *names: str) -> str:
    """The key that is one of these names, in any letter case, or else the first name."""
    if names[0] in fields:
        return names[0]
    return next((key for key in fields if key.strip().lower() in names), names[0])


def _shown(value: Any) -> str:
    return reprlib.repr(value) if isinstance(value, list | dict) else json.dumps(value)[:60]


def _string(fields: dict[str, Any], key: str) -> str:
    if key not in fields:
        raise ValueError(f"'{key}' is missing")
    value = fields[key]
    if not isinstance(value, str):
        raise ValueError(f"{key} is {_shown(value)}, but must be a string")
    return value


def _seconds(fields: dict[str, Any], key: str) -> float:
    value = fields.get(key)
    if value is None:
        return 0.0
    if type(value) not in (int, float) or not 0 <= value <= sys.float_info.max:
        raise ValueError(
            f"{key} is {_shown(value)}, but must be a number of seconds that is not negative"
        )
    return float(value)


def _why_not_json(line: str, error: json.JSONDecodeError) -> str:
    if "\0" in line:
        return "it has zero bytes in it, as UTF-16 does: save the file as UTF-8"
    if line.startswith(("#", "//", "/*", ";")):
        return "it is a comment, which a manifest can't have"
    if not line.startswith("{"):
        return f'it is not a JSON object such as {{"audio_filepath": ...}}: {reprlib.repr(line)}'
    if error.pos >= len(line):
        return "its JSON object does not end on this line: it is cut short, or spread over several"
    return f"it is not valid JSON at column {error.pos + 1}: {error.msg.removesuffix(' at')}"


def _parse_object(line: str) -> dict[str, Any]:
    if line.startswith("["):
        raise ValueError("it begins a JSON array, but a manifest has one JSON object on each line")
    try:
        fields, end = _decode_json(line)
    except json.JSONDecodeError as error:
        raise ValueError(_why_not_json(line, error)) from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    if not isinstance(fields, dict):
        raise ValueError(f"it is not a JSON object: {reprlib.repr(line)}")
    if line.startswith("\r", end):
        raise ValueError("it ends in a bare carriage return: save the file with line feeds")
    if end < len(line):
        raise ValueError(
            f"{reprlib.repr(line[end:])} follows its JSON object, which must stand alone"
        )
    return fields


def _find_audio(name: str, folders: tuple[str, str]) -> str:
    """Looks for the file beside the manifest, and then from the working directory, as NeMo does."""
    beside = name if name.startswith("/") else folders[0] + name
    if os.path.isfile(beside):
        return beside
    if os.path.isfile(other := os.path.join(folders[1], os.path.expanduser(name))):
        return other
    if not name:
        raise ValueError("audio_filepath is empty")
    if os.path.isdir(beside):
        raise ValueError(f"{beside} is a folder, not an audio file")
    hint = ": write paths with /, not \\" if "\\" in name else ""
    raise ValueError(f"there is no file {name if '://' in name else beside}{hint}")


def parse_line(raw: bytes, number: int, folders: tuple[str, str], is_checked: bool) -> Line | None:
    """Parses a line, or returns None if it is empty.

    `folders` are the manifest's folder and the working one, each ending in "/". A line that
    `is_checked` was parsed before, so a missing audio file is left for its reader to report.
    """
    try:
        line = raw.decode().lstrip(_BYTE_ORDER_MARK).strip()
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text: save the file as UTF-8, uncompressed") from None
    if not line:
        return None
    fields = _parse_object(line)
    # Keys may be in any letter case, and have spaces round them. An exact key wins.
    keys = "".join(fields)
    known = fields
    if not keys.islower() or " " in keys:
        known = {key.strip().lower(): value for key, value in fields.items()} | fields
    is_renamed = "audio_filepath" not in known and "audio_filename" in known
    name = _string(known, "audio_filename" if is_renamed else "audio_filepath")
    text = _string(known, "text")
    if not text.isascii() and text.encode(errors="ignore").decode() != text:
        raise ValueError("its text has half of a surrogate pair, which is no character")
    offset, duration = _seconds(known, "offset"), _seconds(known, "duration")
    try:
        audio = _find_audio(name, folders)
    except ValueError:
        if not is_checked:
            raise
        audio = os.path.join(folders[0], name)
    problem = str(known["problem"]) if known.get("problem") else None
    # NeMo takes a duration of 0 for the rest of the file.
    return Line(number, audio, text, offset, duration or None, problem, fields)
