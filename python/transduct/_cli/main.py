"""The `transduct` command."""

import argparse
import json
import sys
from collections.abc import Sequence

from transduct._cli.bench import command as bench
from transduct._runtime.machine import describe_machine


def _info(arguments: argparse.Namespace) -> int:
    facts = describe_machine()
    if arguments.json:
        print(json.dumps(facts, indent=2))
    else:
        for name, value in facts.items():
            print(f"{name.replace('_', ' '):16} {value}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return the exit status."""
    parser = argparse.ArgumentParser(prog="transduct", description="The transducer (RNN-T) loss.")
    commands = parser.add_subparsers(required=True, metavar="command")
    info = commands.add_parser("info", help="version, instruction set, threads and CUDA")
    info.add_argument("--json", action="store_true", help="print JSON")
    info.set_defaults(run=_info)
    bench.add_arguments(commands.add_parser("bench", help="time, memory and error, beside peers"))
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (ValueError, OSError, MemoryError, RuntimeError) as error:
        print(f"transduct: {error}", file=sys.stderr)
        return 2
