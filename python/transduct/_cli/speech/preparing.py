"""`transduct segment` and `transduct check`."""

import argparse
import math
from pathlib import Path
from typing import Any

from transduct import speech
from transduct._cli.messages import FAILURE, say, saying_warnings
from transduct._cli.speech.arguments import add_model_arguments, model_files
from transduct._cli.speech.destinations import Stream, destination_named
from transduct.speech._segmenting.segment import LEAST_MAX_SECONDS


def _seconds(text: str) -> float:
    try:
        if LEAST_MAX_SECONDS <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of at least {LEAST_MAX_SECONDS}")


def _add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        default="-",
        metavar="FILE",
        help="the manifest (default: standard output)",
    )
    add_model_arguments(parser)


def add_segment_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `transduct segment` to `parser`."""
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="AUDIO TEXT",
        help="each recording, followed by its plain text or subtitles in UTF-8",
    )
    parser.add_argument(
        "--max-seconds",
        type=_seconds,
        default=20,
        metavar="SECONDS",
        help="no line is longer (default: %(default)s)",
    )
    _add_shared_arguments(parser)
    parser.set_defaults(run=_segment)


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `transduct check` to `parser`."""
    parser.add_argument(
        "manifest",
        metavar="MANIFEST",
        help="JSON lines with audio_filepath and text, and perhaps offset and duration",
    )
    _add_shared_arguments(parser)
    parser.set_defaults(run=_check)


def _shared_options(arguments: argparse.Namespace) -> dict[str, Any]:
    model_files(arguments.model)  # Refuses a wrong path before PyTorch loads.
    destination = destination_named(arguments.output)
    is_standard = destination == Stream()  # Standard output, which has no path to pass on.
    return {
        "output": destination if is_standard else arguments.output,
        "model": arguments.model,
        "device": arguments.device,
        "dtype": arguments.dtype,
    }


def _lines(count: int) -> str:
    return f"{count} line{'s' * (count != 1)}"


def _counted(report: speech.Report) -> str:
    return f"{_lines(report.count)}, {report.problems} with a problem"


def _segment(arguments: argparse.Namespace) -> int:
    audio, texts = arguments.files[::2], arguments.files[1::2]
    if len(audio) != len(texts):
        raise ValueError(
            "segment takes each recording followed by its text, but the number of files is odd"
        )
    options = _shared_options(arguments)
    with saying_warnings(audio[0] if len(audio) == 1 else None):
        report = speech.segment(audio, texts, max_seconds=arguments.max_seconds, **options)
    kept = sum(line["duration"] for line in report.lines or () if line["problem"] is None)
    say(f"{_counted(report)}; the others last {kept:.1f} s")
    return FAILURE if report.errors else 0


def _check(arguments: argparse.Namespace) -> int:
    manifest = "/dev/stdin" if arguments.manifest == "-" else arguments.manifest
    with saying_warnings():
        report = speech.check(manifest, **_shared_options(arguments))
    error = "unknown" if report.word_error is None else f"{100 * report.word_error:.2f} %"
    if report.errors:
        error += f", without {_lines(len(report.errors))} whose audio was not read"
    say(f"word error {error}; {_counted(report)}")
    return 0
