"""Decides where each recording's result goes, and that no file is lost by it."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from transduct._cli.speech.destinations import (
    Destination,
    Stream,
    check_destinations,
    destination_named,
)
from transduct.speech._formats import FORMATS, recording_id

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_FORMAT_OF_SUFFIX = {form.suffix.lower(): name for name, form in FORMATS.items()}


@dataclass(frozen=True)
class Job:
    """The files of one recording."""

    audio: Path
    transcript: Path | None
    output: Destination
    plot: Destination | None


def _is_folder(name: str, count: int, file_suffixes: Collection[str]) -> bool:
    if name.endswith(os.sep) or os.path.isdir(name):
        return True
    if count == 1 or isinstance(destination_named(name), Stream):
        return False
    if os.path.exists(name) or Path(name).suffix.lower() in file_suffixes:
        raise ValueError(f"{name} is one file, but {count} recordings need a folder")
    return True


def _in_folder(folder: str, audio: Sequence[Path], suffix: str) -> list[Destination]:
    names = [os.path.join(folder, path.stem + suffix) for path in audio]
    return [destination_named(name, makes_folder=True) for name in names]


def _format_of_file(name: str, default: str) -> str:
    suffix = Path(name).suffix.lower()
    if suffix and suffix not in _FORMAT_OF_SUFFIX:
        known = ", ".join(form.suffix for form in FORMATS.values())
        raise ValueError(f"the suffix of {name} is not one of {known}, so give --format")
    return _FORMAT_OF_SUFFIX.get(suffix, default)


def plan_outputs(
    name: str, given_format: str | None, default_format: str, audio: Sequence[Path]
) -> tuple[str, list[Destination]]:
    """The format, and each recording's destination. `name` is the value of -o."""
    if _is_folder(name, len(audio), _FORMAT_OF_SUFFIX):
        chosen = given_format or default_format
        return chosen, _in_folder(name, audio, FORMATS[chosen].suffix)
    chosen = given_format or _format_of_file(name, default_format)
    if len(audio) > 1 and not FORMATS[chosen].holds_several:
        raise ValueError(f"{chosen} holds one recording, so for {len(audio)} give -o FOLDER")
    if chosen == "ctm":
        _check_ids(audio)
    return chosen, [destination_named(name)] * len(audio)


def plan_plots(name: str | None, audio: Sequence[Path]) -> Sequence[Destination | None]:
    """`name` is the value of --plot."""
    if name is None:
        return [None] * len(audio)
    if _is_folder(name, len(audio), PLOT_SUFFIXES):
        return _in_folder(name, audio, PLOT_SUFFIXES[0])
    if Path(name).suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"--plot {name} must be a folder or end in {', '.join(PLOT_SUFFIXES)}")
    return [destination_named(name)] * len(audio)


def _check_ids(audio: Sequence[Path]) -> None:
    owners: dict[str, Path] = {}
    for path in audio:
        name = recording_id(path)
        if name in owners:
            raise ValueError(f"{owners[name]} and {path} would both be named {name} in the CTM")
        owners[name] = path


def check_files(jobs: Sequence[Job], other_inputs: Iterable[Path]) -> None:
    """Refuse a file that can't be written, is an input, or would be written twice."""
    read = [*other_inputs, *(path for job in jobs for path in (job.audio, job.transcript) if path)]
    written = [(f"the result of {job.audio}", job.output) for job in jobs]
    written += [(f"the plot of {job.audio}", job.plot) for job in jobs if job.plot]
    check_destinations(written, read)
