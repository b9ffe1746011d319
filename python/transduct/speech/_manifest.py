"""NeMo's manifests: files with one JSON object on each line."""

import contextlib
import io
import os
from array import array
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import IO, overload

from transduct.speech._audio import open_recording
from transduct.speech._manifest_line import Line, parse_line
from transduct.speech._notices import EXPECTED_ERRORS

_MOST_LINE_BYTES = 64 * 2**20
_MOST_PIPED_BYTES = 2**30


def _end_before(audio: str, offset: float) -> float | None:
    """The file's length in seconds if the offset is past it, and otherwise None.

    Audio that is damaged or unreadable is left to whoever reads it.
    """
    with contextlib.suppress(*EXPECTED_ERRORS):
        from transduct.speech._audio.container import stated_seconds

        if offset < stated_seconds(Path(audio)):
            return None
    # A header may give no length, or too short a one.
    with contextlib.suppress(*EXPECTED_ERRORS):
        if open_recording(audio, offset=offset, duration=0.1).length > 0:
            return None
    with contextlib.suppress(*EXPECTED_ERRORS):
        whole = open_recording(audio)
        if offset >= whole.duration and not whole.damage:
            return whole.duration
    return None


class Manifest(Sequence[Line]):
    """A manifest's lines, which stay in the file until they are asked for. It can be pickled."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._absolute = self.path.expanduser().absolute()
        self._folders = os.path.join(self._absolute.parent, ""), os.path.join(os.getcwd(), "")
        self._piped: bytes | None = None  # A pipe can be read only once.
        if not self._absolute.is_file():
            with self._absolute.open("rb") as pipe:
                self._piped = pipe.read(_MOST_PIPED_BYTES + 1)
            if len(self._piped) > _MOST_PIPED_BYTES:
                raise ValueError(f"{path} is a pipe of more than 1 GiB: save it as a file")
        self._version = self._current_version()
        self._starts, self._numbers = array("q"), array("q")
        latest: dict[str, tuple[float, int]] = {}  # Each file's greatest offset, and its line.
        for start, line in self._scan(is_checked=False):
            self._starts.append(start)
            self._numbers.append(line.number)
            if line.offset > latest.get(line.audio, (0,))[0]:
                latest[line.audio] = line.offset, line.number
        if not self._starts:
            raise ValueError(f"the manifest {path} has no lines")
        for audio, (offset, number) in latest.items():
            if (seconds := _end_before(audio, offset)) is not None:
                raise ValueError(
                    f"{path}, line {number}: the offset {offset:g} is past the end of {audio}, "
                    f"which lasts {seconds:.3f} s"
                )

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
        line = parse_line(raw, self._numbers[index], self._folders, True)
        assert line is not None
        return line

    def __iter__(self) -> Iterator[Line]:
        # Lines that are appended meanwhile, as by `check m.jsonl >> m.jsonl`, are not read.
        with contextlib.closing(self._scan(is_checked=True)) as lines:
            for expected in self._starts:
                start, line = next(lines, (None, None))
                if line is None or start != expected:
                    raise self._changed()
                yield line

    def where(self, line: Line) -> str:
        """The file and the line, to begin a message with."""
        return f"{self.path}, line {line.number}"

    def _current_version(self) -> tuple[int, int] | None:
        if self._piped is not None:
            return None
        status = self._absolute.stat()
        return status.st_size, status.st_mtime_ns

    def _changed(self) -> ValueError:
        return ValueError(f"the manifest {self.path} changed while it was in use")

    def _open(self) -> IO[bytes]:
        if self._current_version() != self._version:
            raise self._changed()
        return self._absolute.open("rb") if self._piped is None else io.BytesIO(self._piped)

    def _scan(self, is_checked: bool) -> Generator[tuple[int, Line], None, None]:
        """Yields the byte at which each line starts, and the line. Empty lines are skipped."""
        start = 0
        with self._open() as file:
            file.seek(0)  # On some systems, every opening of /dev/stdin shares one position.
            for number, raw in enumerate(iter(lambda: file.readline(_MOST_LINE_BYTES), b""), 1):
                try:
                    if len(raw) == _MOST_LINE_BYTES:
                        raise ValueError(f"it is longer than {_MOST_LINE_BYTES >> 20} MiB")
                    line = parse_line(raw, number, self._folders, is_checked)
                except ValueError as error:
                    raise ValueError(f"{self.path}, line {number}: {error}") from None
                if line is not None:
                    yield start, line
                start += len(raw)


def read_manifest(path: str | os.PathLike[str]) -> Manifest:
    """Checks every line of a manifest, and gives them as a sequence.

    A line has `audio` (an absolute path), `text`, `offset`, `duration` (None for the rest of the
    file), `problem`, its `number` in the file, and all its `fields` as a dict.

    Args:
        path: JSON lines with `audio_filepath`, `text`, and perhaps `offset` and `duration`.

    Raises:
        ValueError: For a bad line, with the file, the line and the cause.
    """
    return Manifest(path)
