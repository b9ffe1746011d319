"""The entry point of the `transduct` command, which turns errors and signals into a status."""

import os
import signal
import sys
import traceback
from collections.abc import Sequence
from types import FrameType

_SIGNALLED = 128  # A shell adds the number of the signal that ended a command to this.


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Handles Ctrl-C.

    During an import the process exits at once, since a library may swallow an exception there.
    """
    if any("importlib._bootstrap" in x.f_code.co_filename for x, _ in traceback.walk_stack(frame)):
        os._exit(_SIGNALLED + number)
    raise KeyboardInterrupt


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand and returns the exit status.

    Without `argv`, it reads the process's arguments and installs its own handler of Ctrl-C.
    """
    if argv is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    # These take a while to import, so they come after the handler of Ctrl-C.
    from transduct._cli.messages import EXPECTED_ERRORS, FAILURE, describe, say
    from transduct._cli.parser import make_parser

    try:
        arguments = make_parser().parse_args(argv)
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
