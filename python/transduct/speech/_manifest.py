"""NeMo's manifests: files with one JSON object on each line."""

import io
import json
import math
import os
from array import array
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, overload

from transduct.speech._manifest_line import Line, parse_line

_MOST_LINE_BYTES = 64 * 2**20
_MOST_PIPED_BYTES = 2**30


class Manifest(Sequence[Line]):
    """Its lines stay in the file, and are parsed when they are asked for. It can be pickled.

    `durations` has each line's duration, or NaN if the line gives none. `has_problem` has 0 or 1.
    """

    def __init__(self, path: str | os.PathLike[str], needs_text: bool = True) -> None:
        self.path = Path(path)
        self._absolute = self.path.expanduser().absolute()
        self._folders = os.path.join(self._absolute.parent, ""), os.path.join(os.getcwd(), "")
        self._needs_text = needs_text
        self._piped: bytes | None = None  # A pipe can be read only once.
        if not self._absolute.is_file():
            with self._absolute.open("rb") as pipe:
                self._piped = pipe.read(_MOST_PIPED_BYTES + 1)
            if len(self._piped) > _MOST_PIPED_BYTES:
                raise ValueError(f"{path} is a pipe of more than 1 GiB: save it as a file")
        self._version = self._current_version()
        self._starts, self._numbers = array("q"), array("q")
        self.durations, self.has_problem = array("d"), bytearray()
        for start, line in self._scan(is_checked=False):
            self._starts.append(start)
            self._numbers.append(line.number)
            self.durations.append(line.duration or math.nan)
            self.has_problem.append(line.problem is not None)
        if not self._starts:
            raise ValueError(f"the manifest {path} has no lines")

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> Line: ...
    @overload
    def __getitem__(self, index: slice) -> list[Line]: ...
    def __getitem__(self, index: int | slice) -> Line | list[Line]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        with self._open() as file:
            file.seek(self._starts[index])
            raw = file.readline()
        line = parse_line(raw, self._numbers[index], self._folders, self._needs_text, True)
        assert line is not None
        return line

    def __iter__(self) -> Iterator[Line]:
        return (line for _, line in self._scan(is_checked=True))

    def where(self, line: Line) -> str:
        """The file and the line, to begin a message with."""
        return f"{self.path}, line {line.number}"

    def _current_version(self) -> tuple[int, int] | None:
        if self._piped is not None:
            return None
        status = self._absolute.stat()
        return status.st_size, status.st_mtime_ns

    def _open(self) -> IO[bytes]:
        if self._current_version() != self._version:
            raise ValueError(f"the manifest {self.path} changed while it was in use")
        return self._absolute.open("rb") if self._piped is None else io.BytesIO(self._piped)

    def _scan(self, is_checked: bool) -> Iterator[tuple[int, Line]]:
        """Each line that is not empty, after the byte at which it starts."""
        start = 0
        with self._open() as file:
            for number, raw in enumerate(iter(lambda: file.readline(_MOST_LINE_BYTES), b""), 1):
                try:
                    if len(raw) == _MOST_LINE_BYTES:
                        raise ValueError(f"it is longer than {_MOST_LINE_BYTES >> 20} MiB")
                    line = parse_line(raw, number, self._folders, self._needs_text, is_checked)
                except ValueError as error:
                    raise ValueError(f"{self.path}, line {number}: {error}") from None
                if line is not None:
                    yield start, line
                start += len(raw)


def read_manifest(path: str | os.PathLike[str], needs_text: bool = True) -> Manifest:
    """Check every line. The first bad one is a ValueError with the file, the line and the cause."""
    return Manifest(path, needs_text)


def format_line(fields: Mapping[str, Any]) -> str:
    """One line of a manifest. It is valid UTF-8, also if a file's name is not."""
    text = json.dumps(fields, ensure_ascii=False).encode(errors="backslashreplace").decode()
    # Some readers end a line at these too.
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text + "\n"
