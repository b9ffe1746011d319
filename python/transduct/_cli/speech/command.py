"""The arguments of `transcribe` and `align`, and the checks that need nothing to be loaded."""

import argparse
import importlib.util
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from transduct._cli.speech.plan import Job, check_files, plan_outputs, plan_plots
from transduct._core import max_beam
from transduct.speech._formats import FORMATS

_LIBRARIES = ("soundfile", "soxr", "tqdm", "torch", "transformers")


def _beam(text: str) -> int:
    """The decoder would state its limit only after the model has loaded."""
    if not (text.isdecimal() and 1 <= int(text) <= max_beam):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {max_beam}")
    return int(text)


def _add_shared_arguments(parser: argparse.ArgumentParser, default_format: str) -> None:
    add = parser.add_argument
    add(
        "--model",
        required=True,
        help="a Parakeet: a folder, or a name on the model hub such as nvidia/parakeet-tdt-0.6b-v3",
    )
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
    add("--device", default="cpu", help="where the encoder runs, such as cuda (default: cpu)")
    parser.set_defaults(default_format=default_format)


def add_transcribe_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `transduct transcribe` to `parser`."""
    add = parser.add_argument
    add("audio", nargs="+", type=Path, metavar="AUDIO", help="WAV, FLAC, MP3, Ogg and others")
    _add_shared_arguments(parser, default_format="text")
    add("--beam", type=_beam, default=1, help="hypotheses to keep (default: 1, which is greedy)")
    add("--hotwords", type=Path, metavar="FILE", help="phrases to favour, one on each line")
    parser.set_defaults(run=_transcribe)


def add_align_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `transduct align` to `parser`."""
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="AUDIO TRANSCRIPT",
        help="each recording, followed by its text in UTF-8",
    )
    _add_shared_arguments(parser, default_format="json")
    parser.set_defaults(run=_align, beam=1, hotwords=None)


def _check_libraries(draws: bool) -> None:
    needed = [*_LIBRARIES, "matplotlib"] if draws else _LIBRARIES
    missing = [name for name in needed if importlib.util.find_spec(name) is None]
    if missing:
        raise ValueError(f"this needs {', '.join(missing)}: pip install 'transduct[speech]'")


def _model_files(name: str) -> list[Path]:
    """The files of a model in a folder. A name on the hub has none."""
    if os.path.isdir(name):
        if not Path(name, "config.json").is_file():
            raise ValueError(f"the folder {name} holds no model: it has no config.json")
        return list(Path(name).iterdir())
    is_path = os.path.exists(name) or name.startswith((os.sep, ".", "~")) or name.count("/") > 1
    if is_path:
        raise ValueError(f"the model {name} is neither a folder nor a name on the model hub")
    return []


def _run(
    arguments: argparse.Namespace, audio: Sequence[Path], transcripts: Sequence[Path | None]
) -> int:
    _check_libraries(draws=arguments.plot is not None)
    chosen, outputs = plan_outputs(
        arguments.output, arguments.format, arguments.default_format, audio
    )
    jobs = list(map(Job, audio, transcripts, outputs, plan_plots(arguments.plot, audio)))
    hotword_files = [arguments.hotwords] if arguments.hotwords else []
    check_files(jobs, [*hotword_files, *_model_files(arguments.model)])

    from transduct._cli.speech.batch import Settings, run_jobs  # It needs the libraries.

    settings = Settings(
        arguments.model, arguments.device, chosen, arguments.beam, arguments.hotwords
    )
    logging.disable(logging.ERROR)  # The libraries log at length what they then raise.
    try:
        return run_jobs(jobs, settings)
    finally:
        logging.disable(logging.NOTSET)


def _transcribe(arguments: argparse.Namespace) -> int:
    return _run(arguments, arguments.audio, [None] * len(arguments.audio))


def _align(arguments: argparse.Namespace) -> int:
    audio, transcripts = arguments.files[::2], arguments.files[1::2]
    order = "align takes each recording followed by its transcript"
    if len(audio) != len(transcripts):
        raise ValueError(f"{order}, but the number of files is odd")
    # `*.wav *.txt` would otherwise pair one recording with another's text.
    for path in audio:
        if path.suffix.lower() == ".txt":
            raise ValueError(f"{order}, but {path} stands where a recording should")
    return _run(arguments, audio, transcripts)
