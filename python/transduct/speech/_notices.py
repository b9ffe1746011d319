"""Warnings that name the file they are about, and errors in plain words."""

import importlib.util
import os
import warnings

# What bad input, or a machine that lacks something, can cause. Anything else is a bug.
EXPECTED_ERRORS = (ValueError, OSError, MemoryError, RuntimeError, ImportError)


class SpeechWarning(UserWarning):
    """A warning about one input.

    Its two arguments are the input's name (or None) and the message.
    """

    def __str__(self) -> str:
        return ": ".join(str(part) for part in self.args if part is not None)


class FailureWarning(SpeechWarning):
    """An input among several gave no result."""


def warn(subject: object, message: str, kind: type[SpeechWarning] = SpeechWarning) -> None:
    """Warns about the file `subject`, which is None for samples in memory."""
    # With no registry, Python does not hide the same message when it comes from a later call.
    warnings.warn_explicit(kind(subject, message), kind, "transduct.speech", 1)


def describe(error: BaseException, *subjects: str | os.PathLike[str] | None) -> str:
    """The error's cause in plain words.

    `subjects` are the files that the error may be about. If the cause names none, the first is put
    before it.
    """
    if isinstance(error, OSError) and error.filename is not None:
        cause = f"{error.filename}: {error.strerror}"
    elif isinstance(error, MemoryError) and not str(error):
        cause = "out of memory"
    else:
        cause = str(error)
    names = [os.fspath(subject) for subject in subjects if subject is not None]
    return cause if not names or any(x in cause for x in names) else f"{names[0]}: {cause}"


def require(*modules: str) -> None:
    """Raises an ImportError that names the `speech` extra if a module is missing.

    None of the modules is imported.
    """
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if missing:
        raise ImportError(f"this needs {', '.join(missing)}: pip install 'transduct[speech]'")
