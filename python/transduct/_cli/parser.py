"""Declares the subcommands and their arguments. `main.py` runs them, and reports their errors."""

import argparse
import json

from transduct._cli.bench import command as bench
from transduct._cli.speech import finetune, preparing, recognizing
from transduct._runtime.machine import describe_machine


def _info(arguments: argparse.Namespace) -> int:
    facts = describe_machine()
    if arguments.json:
        print(json.dumps(facts, indent=2))
    else:
        for name, value in facts.items():
            print(f"{name.replace('_', ' '):16} {value}")
    return 0


def make_parser() -> argparse.ArgumentParser:
    """The parser.

    It sets `run` to a function that takes the arguments and returns the exit status.
    """
    parser = argparse.ArgumentParser(
        prog="transduct",
        description="Time the transducer (RNN-T) loss, transcribe or align speech, and fine-tune.",
    )
    commands = parser.add_subparsers(required=True, metavar="command")
    info = commands.add_parser(
        "info", help="version, instruction set, threads, and the route of each device"
    )
    info.add_argument("--json", action="store_true", help="print JSON")
    info.set_defaults(run=_info)
    bench.add_arguments(commands.add_parser("bench", help="time, memory and error, beside peers"))
    recognizing.add_transcribe_arguments(
        commands.add_parser("transcribe", help="speech to timed words")
    )
    recognizing.add_align_arguments(
        commands.add_parser("align", help="the times of a transcript's words")
    )
    preparing.add_segment_arguments(
        commands.add_parser("segment", help="cut long recordings and their texts into a manifest")
    )
    preparing.add_check_arguments(
        commands.add_parser("check", help="find a manifest's wrong texts, and the word error")
    )
    finetune.add_arguments(commands.add_parser("finetune", help="adapt a model to your speech"))
    return parser
