"""Where the lines of a new manifest go, and what the call that made them returns."""

import contextlib
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transduct._runtime.whole_files import is_stream, whole_file


@dataclass
class Report:
    """The result of `segment` or `check`.

    Attributes:
        lines: The fields of each line. After `check` with an `output` it is None, to save memory.
        count: How many lines there are.
        problems: How many of them have a problem.
        word_error: From `check`: the model's errors, as a share of the words of all the texts.
            Lines whose audio was not read don't count. With no words left, it is None.
        errors: A message for each recording that `segment` could not read whole, or for each line
            whose audio `check` did not read.
    """

    lines: list[dict[str, Any]] | None = field(repr=False)
    count: int = 0
    problems: int = 0
    word_error: float | None = None
    errors: list[str] = field(default_factory=list)

    def _add(self, fields: dict[str, Any]) -> None:
        self.count += 1
        self.problems += fields["problem"] is not None
        if self.lines is not None:
            self.lines.append(fields)


class ManifestWriter(NamedTuple):
    write: Callable[[Mapping[str, Any]], object]
    folder: str | None  # The folder from which relative paths start. A stream has none.


def format_line(fields: Mapping[str, Any]) -> str:
    """One line of a manifest. It is valid UTF-8, also if a file's name is not."""
    text = json.dumps(fields, ensure_ascii=False).encode(errors="backslashreplace").decode()
    for separator in "\x85\u2028\u2029":  # Some readers end a line at these too.
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text + "\n"


def _check_replaceable(path: str, inputs: Iterable[str | os.PathLike[str]]) -> None:
    if os.path.isdir(path) or not os.path.basename(path):
        raise ValueError(f"{path} can't be written: a manifest is a file, not a folder")
    if not os.path.isfile(path):
        return
    status = os.stat(path)
    for name in inputs:
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.stat(name)):
                raise ValueError(f"the output would overwrite the input {name}")
    if not os.access(path, os.W_OK):
        raise ValueError(f"{path} can't be written: it is read-only")


@contextlib.contextmanager
def writing_manifest(
    output: Any, inputs: Iterable[str | os.PathLike[str]]
) -> Iterator[ManifestWriter]:
    """Yields a writer to `output`, which is None, an open file or a path.

    A path's file appears only if the `with` block raises nothing. It may not be one of `inputs`.
    """
    if output is None:
        yield ManifestWriter(lambda fields: None, None)
    elif isinstance(output, io.TextIOBase):
        yield ManifestWriter(lambda fields: output.write(format_line(fields)), None)
    elif hasattr(output, "write"):
        yield ManifestWriter(lambda fields: output.write(format_line(fields).encode()), None)
    else:
        path = os.path.expanduser(os.fsdecode(output))
        _check_replaceable(path, inputs)
        folder = None if is_stream(path) else os.path.dirname(path)
        with whole_file(path) as file:
            yield ManifestWriter(lambda fields: file.write(format_line(fields).encode()), folder)
