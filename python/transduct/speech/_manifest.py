"""NeMo's manifests: files with one JSON object on each line."""

import contextlib
import io
import math
import os
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, overload

from transduct.speech._audio import open_recording
from transduct.speech._manifest_line import Line, parse_line
from transduct.speech._notices import EXPECTED_ERRORS

_MOST_LINE_BYTES = 64 * 2**20
_MOST_PIPED_BYTES = 2**30
_MOST_OPENED = 50  # So many audio files are opened, to see that their lines' offsets lie in them.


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
        latest: dict[str, Line] = {}  # For each file, the line with the greatest offset.
        for start, line in self._scan(is_checked=False):
            self._starts.append(start)
            self._numbers.append(line.number)
            self.durations.append(line.duration or math.nan)
            self.has_problem.append(line.problem is not None)
            other = latest.get(line.audio)
            if line.offset > (other.offset if other else 0) and (
                other or len(latest) < _MOST_OPENED
            ):
                latest[line.audio] = line
        if not self._starts:
            raise ValueError(f"the manifest {path} has no lines")
        for line in latest.values():
            self._check_offset(line)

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

    def _check_offset(self, line: Line) -> None:
        """Audio that is damaged or unreadable is left to whoever reads it."""
        with contextlib.suppress(*EXPECTED_ERRORS):
            if open_recording(line.audio, offset=line.offset, duration=0.1).length > 0:
                return
        try:
            whole = open_recording(line.audio)
        except EXPECTED_ERRORS:
            return
        if line.offset >= whole.duration and not whole.damage:
            raise ValueError(
                f"{self.where(line)}: the offset {line.offset:g} is past the end of {line.audio}, "
                f"which lasts {whole.duration:.3f} s"
            )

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
