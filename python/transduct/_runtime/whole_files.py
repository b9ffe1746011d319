"""Writes a file whole or not at all, so a failure or Ctrl-C leaves an earlier file as it was."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# Names of open descriptors. They are streams even if the shell has redirected them to a file.
_DESCRIPTOR_NAME = re.compile(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+")


def is_stream(path: str | os.PathLike[str]) -> bool:
    """Whether the path names a pipe, a device or an open descriptor, which can't be replaced."""
    is_special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    return is_special or bool(_DESCRIPTOR_NAME.fullmatch(os.fspath(path)))


@contextlib.contextmanager
def naming_write_errors(name: object) -> Iterator[None]:
    """Gives a failed write a message with the destination's name, and keeps its type and errno."""
    try:
        yield
    except OSError as error:
        named = type(error)(f"{name} can't be written: {error.strerror or error}")
        named.errno = error.errno
        raise named from error


def _replace(target: Path, content: BinaryIO) -> None:
    """Copies the nameless draft to a named file, syncs that, and renames it over `target`."""
    with tempfile.TemporaryDirectory(prefix=".transduct-", dir=target.parent) as folder:
        copy = Path(folder) / target.name
        with copy.open("wb") as file:
            shutil.copyfileobj(content, file)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, copy)
        copy.replace(target)


@contextlib.contextmanager
def whole_file(path: str | os.PathLike[str], makes_folder: bool = False) -> Iterator[BinaryIO]:
    """Opens a draft beside `path`, which takes its place if the block ends without an exception.

    The draft has no name until then, so even a process that is killed in the block leaves nothing.
    A symbolic link stays and leads to the new file, which keeps the old file's permissions.
    A stream is appended to directly. An OSError in the block is taken for a failed write.
    """
    with naming_write_errors(path):
        if is_stream(path):
            with open(path, "ab") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        if makes_folder:
            target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=target.parent) as draft:
            yield draft
            draft.seek(0)
            _replace(target, draft)


def write_whole(path: str | os.PathLike[str], content: bytes, makes_folder: bool = False) -> None:
    """Writes `content` through `whole_file`."""
    with whole_file(path, makes_folder) as file:
        file.write(content)
