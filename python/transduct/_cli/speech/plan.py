"""Decides which recordings are read and where each result goes, without overwriting an input."""

import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from transduct._cli.speech.destinations import (
    Destination,
    Stream,
    check_destinations,
    destination_named,
)
from transduct.speech._audio import list_recordings
from transduct.speech._formats import (
    FORMAT_OF_SUFFIX,
    FORMATS,
    PLOT_SUFFIXES,
    choose_format,
    plot_format,
    recording_id,
)
from transduct.speech._text_files import TRANSCRIPT_SUFFIXES


class Source(NamedTuple):
    """The inputs for one recording."""

    audio: Path
    transcript: Path | None = None  # None when the recording is to be transcribed.
    # The folder that the command named, if the recording was found in one.
    folder: Path | None = None

    def name_in(self, folder: str | Path, suffix: str) -> str:
        """The path in `folder` of a file named after the recording, in the same subfolder."""
        subfolders = self.audio.parent.relative_to(self.folder).parts if self.folder else ()
        return os.path.join(folder, *subfolders, self.audio.stem + suffix)


class Job(NamedTuple):
    """The files of one recording."""

    source: Source
    output: Destination
    format: str
    is_named: bool  # Whether the result must name its recording, since others may share its output.
    plot: Destination | None  # None without --plot.


def find_recordings(paths: Iterable[Path]) -> list[Source]:
    """A source for each file, and for each recording in a folder."""
    sources = []
    for path in paths:
        if os.path.isdir(path):
            sources += [Source(audio, folder=path) for audio in list_recordings(path)]
        else:
            sources.append(Source(path))
    return sources


def _with_transcript_from(folder: Path, source: Source) -> Source:
    """Adds the transcript of the same name. If none exists, reading it will report that later."""
    suffixes = [x for suffix in TRANSCRIPT_SUFFIXES for x in (suffix, suffix.upper())]
    names = [Path(source.name_in(folder, suffix)) for suffix in suffixes]
    return source._replace(transcript=next(filter(os.path.exists, names), names[0]))


def find_pairs(paths: Sequence[Path]) -> list[Source]:
    """The sources for `align`, whose paths alternate between recordings and transcripts.

    A folder that is given alone holds both.
    """
    if len(paths) == 1 and os.path.isdir(paths[0]):
        paths = [*paths, *paths]
    order = "align takes each recording followed by its transcript"
    if len(paths) % 2:
        raise ValueError(f"{order}, but the number of files is odd")
    sources = []
    for audio, transcript in zip(paths[::2], paths[1::2], strict=True):
        # `*.wav *.txt` would otherwise pair one recording with another's text.
        if audio.suffix.lower() in TRANSCRIPT_SUFFIXES:
            raise ValueError(f"{order}, but {audio} stands where a recording should")
        if not os.path.isdir(audio):
            sources.append(Source(audio, transcript))
        elif os.path.isdir(transcript):
            sources += [_with_transcript_from(transcript, x) for x in find_recordings([audio])]
        else:
            raise ValueError(f"{audio} is a folder, so {transcript} must be a folder too")
    return sources


def _is_folder(name: str, sources: Sequence[Source], file_suffixes: Collection[str]) -> bool:
    """Whether the value of -o or --plot is meant as a folder."""
    if name.endswith(os.sep) or os.path.isdir(name):
        return True
    if isinstance(destination_named(name), Stream):
        return False
    is_file = os.path.exists(name) or Path(name).suffix.lower() in file_suffixes
    if len(sources) == 1:
        return sources[0].folder is not None and not is_file
    if is_file:
        raise ValueError(f"{name} is one file, but {len(sources)} recordings need a folder")
    return True


def _in_order_of_ctm(sources: Iterable[Source]) -> list[Source]:
    """NIST's tools want the recordings sorted by name."""
    owners: dict[str, Source] = {}
    for source in sources:
        name = recording_id(source.audio)
        if name in owners:
            both = f"{owners[name].audio} and {source.audio}"
            raise ValueError(f"{both} would both be named {name} in the CTM")
        owners[name] = source
    return [owners[name] for name in sorted(owners)]


def plan_jobs(
    sources: Sequence[Source],
    output: str,
    given_format: str | None,
    default_format: str,
    plot: str | None,
    other_inputs: Iterable[Path],
) -> list[Job]:
    """A job for each source. `output` and `plot` are the values of -o and --plot.

    Raises ValueError if an output would overwrite an input or another output.
    """
    to_folder = _is_folder(output, sources, FORMAT_OF_SUFFIX)
    chosen = choose_format("" if to_folder else output, given_format, default_format, "--format")
    if not to_folder and len(sources) > 1 and not FORMATS[chosen].holds_several:
        raise ValueError(f"{chosen} holds one recording, so for {len(sources)} give -o FOLDER")
    if not to_folder and chosen == "ctm":
        sources = _in_order_of_ctm(sources)
    plots_to_folder = plot is not None and _is_folder(plot, sources, PLOT_SUFFIXES)
    if plot is not None and not plots_to_folder:
        plot_format(plot)  # Refuses an unknown suffix.

    def place(source: Source, name: str, is_folder: bool, suffix: str) -> Destination:
        return destination_named(source.name_in(name, suffix) if is_folder else name, is_folder)

    jobs = []
    for source in sources:
        result = place(source, output, to_folder, FORMATS[chosen].suffix)
        is_one_of_several = len(sources) > 1 or source.folder is not None
        picture = None if plot is None else place(source, plot, plots_to_folder, PLOT_SUFFIXES[0])
        is_named = is_one_of_several and isinstance(result, Stream)
        jobs.append(Job(source, result, chosen, is_named, picture))
    read = [*other_inputs, *(path for x in sources for path in (x.audio, x.transcript) if path)]
    written = [(f"the result of {job.source.audio}", job.output) for job in jobs]
    written += [(f"the plot of {job.source.audio}", job.plot) for job in jobs if job.plot]
    check_destinations(written, read)
    return jobs
