"""The `transduct` command."""

import argparse
import json
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from types import FrameType

from transduct._cli.bench import command as bench
from transduct._cli.messages import EXPECTED_ERRORS, FAILURE, describe, say
from transduct._cli.speech import command as speech
from transduct._cli.speech import finetune, preparing
from transduct._runtime.machine import describe_machine

_SIGNALLED = 128  # A shell adds the number of the signal that ended a command to this.


def _info(arguments: argparse.Namespace) -> int:
    facts = describe_machine()
    if arguments.json:
        print(json.dumps(facts, indent=2))
    else:
        for name, value in facts.items():
            print(f"{name.replace('_', ' '):16} {value}")
    return 0


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Ends the process at once during an import, where a library may swallow an exception."""
    if any("importlib._bootstrap" in x.f_code.co_filename for x, _ in traceback.walk_stack(frame)):
        os._exit(_SIGNALLED + number)
    raise KeyboardInterrupt


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return the exit status. Without `argv`, it is the whole process."""
    if argv is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    parser = argparse.ArgumentParser(prog="transduct", description="The transducer (RNN-T) loss.")
    commands = parser.add_subparsers(required=True, metavar="command")
    info = commands.add_parser(
        "info", help="version, instruction set, threads, and the route of each device"
    )
    info.add_argument("--json", action="store_true", help="print JSON")
    info.set_defaults(run=_info)
    bench.add_arguments(commands.add_parser("bench", help="time, memory and error, beside peers"))
    speech.add_transcribe_arguments(commands.add_parser("transcribe", help="speech to timed words"))
    speech.add_align_arguments(
        commands.add_parser("align", help="the times of a transcript's words")
    )
    preparing.add_segment_arguments(
        commands.add_parser("segment", help="cut long recordings and their texts into a manifest")
    )
    preparing.add_check_arguments(
        commands.add_parser("check", help="find a manifest's wrong texts, and the word error")
    )
    finetune.add_arguments(commands.add_parser("finetune", help="adapt a model to your speech"))
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    except BrokenPipeError:
        # Python flushes standard output as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGNALLED + signal.SIGPIPE
    except EXPECTED_ERRORS as error:
        say(describe(error))
        return FAILURE
