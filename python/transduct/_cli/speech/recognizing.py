"""The arguments of `transcribe` and `align`, and the checks that need nothing to be loaded."""

import argparse
import functools
from pathlib import Path

from transduct._cli.messages import say, saying_warnings
from transduct._cli.speech.arguments import add_model_arguments, model_files
from transduct._cli.speech.batch import run_jobs
from transduct._cli.speech.plan import Source, find_pairs, find_recordings, plan_jobs
from transduct._core import max_beam
from transduct.speech import Recognizer
from transduct.speech._formats import FORMATS
from transduct.speech._hotwords import HotwordError
from transduct.speech._notices import require
from transduct.speech._scripts import script_names
from transduct.speech._text_files import read_hotwords


def _beam(text: str) -> int:
    """Parses --beam. The decoder would state its limit only after the model has loaded."""
    if not (text.isdecimal() and 1 <= int(text) <= max_beam):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {max_beam}")
    return int(text)


def _add_shared_arguments(parser: argparse.ArgumentParser, default_format: str) -> None:
    add = parser.add_argument
    add_model_arguments(parser)
    add(
        "-o",
        "--output",
        default="-",
        metavar="PATH",
        help="a file, or a folder for a file per recording (default: standard output)",
    )
    add(
        "--format",
        type=str.lower,
        choices=FORMATS,
        help=f"(default: by the suffix of -o, or else {default_format})",
    )
    add("--plot", metavar="PATH", help="draw the words: a .png, .svg or .pdf file, or a folder")
    parser.set_defaults(default_format=default_format)


def add_transcribe_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `transduct transcribe` to `parser`."""
    add = parser.add_argument
    add("audio", nargs="+", type=Path, metavar="AUDIO", help="an audio or video file, or a folder")
    _add_shared_arguments(parser, default_format="text")
    add("--beam", type=_beam, default=1, help="hypotheses to keep (default: 1, which is greedy)")
    add("--hotwords", type=Path, metavar="FILE", help="phrases to favour, one on each line")
    add("--script", help="keep to a script, such as latin or latin,greek (default: any)")
    parser.set_defaults(run=_transcribe, cue_per_line=False)


def add_align_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `transduct align` to `parser`."""
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        type=Path,
        metavar="AUDIO TRANSCRIPT",
        help="each recording followed by its plain text, SRT or WebVTT; or a folder of each",
    )
    _add_shared_arguments(parser, default_format="json")
    add("--cue-per-line", action="store_true", help="make a subtitle of each line of plain text")
    parser.set_defaults(run=_align, beam=1, hotwords=None, script=None)


def _run(arguments: argparse.Namespace, sources: list[Source]) -> int:
    """Checks all that it can before the slow model is loaded, and returns the exit status."""
    require("av", "tqdm", "torch", "transformers", *(["matplotlib"] if arguments.plot else []))
    if arguments.script is not None:
        script_names(arguments.script)  # Refuses an unknown script.
    hotword_files = [arguments.hotwords] if arguments.hotwords else []
    jobs = plan_jobs(
        sources,
        arguments.output,
        arguments.format,
        arguments.default_format,
        arguments.plot,
        other_inputs=[*hotword_files, *model_files(arguments.model)],
    )
    hotwords = read_hotwords(arguments.hotwords) if arguments.hotwords else None
    if hotwords == []:
        say(f"{arguments.hotwords}: warning: it has no hotwords")
    load = functools.partial(
        Recognizer,
        arguments.model,
        device=arguments.device,
        dtype=arguments.dtype,
        beam=arguments.beam,
        hotwords=hotwords,
        script=arguments.script,
    )
    try:
        with saying_warnings():
            return run_jobs(jobs, load, arguments.cue_per_line)
    except HotwordError as error:
        raise ValueError(f"{arguments.hotwords}: {error}") from error


def _transcribe(arguments: argparse.Namespace) -> int:
    return _run(arguments, find_recordings(arguments.audio))


def _align(arguments: argparse.Namespace) -> int:
    return _run(arguments, find_pairs(arguments.files))
