"""One command in a process group of its own, with a log and a deadline."""

import contextlib
import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
POLL_SECONDS = 0.05
# How long a process gets to print its stacks, and then to die. One that is stuck in the driver may
# never die, and is left behind.
DYING_SECONDS = 3


def run(
    command: list[str],
    log: Path,
    variables: dict[str, str],
    deadline: float,
    is_stuck: Callable[[], bool] = lambda: False,
) -> int | None:
    """The exit status, or None if it had to be stopped. Its output is added to `log`."""
    with log.open("a") as file:
        print("$", *command, file=file, flush=True)
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"} | variables,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
            # The core of a process that has a GPU takes minutes to write.
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
        )
    try:
        while process.poll() is None and time.monotonic() < deadline and not is_stuck():
            time.sleep(POLL_SECONDS)
        return process.poll()
    finally:
        # Python prints every thread's stack at SIGABRT. This also ends children that were left.
        for ending in (signal.SIGABRT, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, ending)
                process.wait(DYING_SECONDS)


def describe(status: int | None) -> str:
    if status is None:
        return "stopped at its deadline"
    return f"killed by {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
