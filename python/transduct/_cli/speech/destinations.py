"""Places to write a result to. A file appears whole or not at all."""

import os
import sys
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path

from transduct._runtime.whole_files import is_stream, naming_write_errors, write_whole

_STANDARD_OUTPUT_NAMES = ("-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")


@dataclass(frozen=True)
class Stream:
    """A pipe, a device or an open descriptor, which is appended to since it can't be replaced."""

    path: Path | None = None  # None is standard output.

    def write(self, content: bytes) -> None:
        if self.path is not None:
            write_whole(self.path, content)
            return
        # sys.stdout would repeat a failed write at exit or, if unbuffered, let a short one pass.
        descriptor = sys.stdout.fileno()
        with naming_write_errors("standard output"), open(descriptor, "wb", closefd=False) as out:
            out.write(content)


@dataclass(frozen=True)
class File:
    """A regular file, which need not exist yet."""

    path: Path
    makes_folder: bool = False  # Whether missing folders above the file are created.

    @property
    def target(self) -> Path:
        """The file that is replaced. A symbolic link stays, and then leads to the new file."""
        return Path(os.path.realpath(self.path))

    def check(self) -> None:
        """Refuse now what would fail after the work is done."""
        target = self.target
        folder = target.parent
        while self.makes_folder and not folder.exists():
            folder = folder.parent
        if not folder.is_dir():
            raise ValueError(f"{self.path} can't be written: there is no folder {folder}")
        if target.is_dir() or target.is_symlink():
            raise ValueError(f"{self.path} can't be written: it is a folder, or a loop of links")
        for needed in (folder, target):
            if needed.exists() and not os.access(needed, os.W_OK):
                raise ValueError(f"{self.path} can't be written: {needed} is read-only")

    def write(self, content: bytes) -> None:
        write_whole(self.path, content, self.makes_folder)


Destination = Stream | File


def destination_named(name: str, makes_folder: bool = False) -> Destination:
    """Standard output, another stream, or a file."""
    if name in _STANDARD_OUTPUT_NAMES:
        if sys.stdout is None:
            raise ValueError("standard output is closed, so give -o")
        return Stream()
    return Stream(Path(name)) if is_stream(name) else File(Path(name), makes_folder)


def _identity(path: Path) -> Hashable:
    """A key that is equal for all names of one file.

    Names of files that don't exist yet are compared without letter case, as some file systems do.
    """
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path).casefold()
    return status.st_dev, status.st_ino


def check_destinations(outputs: Iterable[tuple[str, Destination]], inputs: Iterable[Path]) -> None:
    """Refuses a file that can't be written, is an input, or would be written twice.

    Each output comes with its description for messages, such as "the plot of a.wav".
    """
    read = {_identity(path): path for path in inputs}
    writers: dict[Hashable, str] = {}
    for writer, file in outputs:
        if not isinstance(file, File):
            continue
        identity = _identity(file.path)
        if identity in read:
            raise ValueError(f"{writer} would overwrite the input {read[identity]}")
        if identity in writers:
            raise ValueError(f"{writers[identity]} and {writer} would both be {file.path}")
        writers[identity] = writer
        file.check()
