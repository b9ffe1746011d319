"""Errors and warnings, as one line each on standard error."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from transduct.speech._formats import printable
from transduct.speech._notices import EXPECTED_ERRORS, FailureWarning, SpeechWarning, describe

__all__ = [
    "EXPECTED_ERRORS",
    "FAILURE",
    "describe",
    "say",
    "saying_warnings",
    "without_progress_bars",
]

# The exit status for any error. argparse uses the same one. Only `bench` exits with 1, which means
# that its results were imprecise.
FAILURE = 2


def without_progress_bars() -> contextlib.AbstractContextManager[None]:
    """Takes the bars off the terminal while something else is printed."""
    tqdm = sys.modules.get("tqdm")
    return tqdm.tqdm.external_write_mode(sys.stderr) if tqdm else contextlib.nullcontext()


def say(message: str) -> None:
    """Prints a message that is not a result, on standard error."""
    if sys.stderr is not None:  # With stderr closed, print would write to standard output.
        with without_progress_bars():
            print("transduct:", *printable(message).splitlines(), file=sys.stderr)


@contextlib.contextmanager
def saying_warnings(subject: object = None) -> Iterator[None]:
    """Prints each warning as it comes: once, or every time for a `FailureWarning`.

    A `SpeechWarning` names its own input, if any. Other warnings are printed as about `subject`.
    The libraries' logs are hidden meanwhile, since they log at length what they then raise.
    """
    said = set()

    def show(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        name, text = message.args if isinstance(message, SpeechWarning) else (subject, message)
        line = f"warning: {text}" if name is None else f"{name}: warning: {text}"
        if isinstance(message, FailureWarning):
            say(str(message))
        elif line not in said:
            said.add(line)
            say(line)

    hidden_before = logging.root.manager.disable
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = show
        try:
            logging.disable(logging.ERROR)
            yield
        finally:
            logging.disable(hidden_before)
