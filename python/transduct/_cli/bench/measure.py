"""Measures the time, peak memory and error of each *contender*, a way to do the same step.

The contenders take turns, so that a change in the machine's load affects them all alike.
"""

import ctypes
import os
import re
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import transduct


@dataclass
class Contender:
    """One way to do a step."""

    name: str
    step: Callable[[], Any]
    reset: Callable[[], object] = lambda: None  # Untimed, before each step.
    # From a step's output to the errors of its loss (None if unknown) and of its gradient.
    errors: Callable[[Any], tuple[float | None, float]] | None = None
    scale: float = 1  # Multiplies the time of a step that does only a part of the work.


@dataclass
class Result:
    """What was measured of one contender. An error that was not measured is None."""

    name: str
    peak_bytes: int
    loss_error: float | None = None
    gradient_error: float | None = None
    seconds: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        """The seconds that a step takes."""
        return statistics.median(self.seconds)

    def check(self, contender: Contender, output: Any) -> None:
        """Records the errors of `output`, where they are NaN or larger than those so far."""
        if contender.errors:
            loss, gradient = contender.errors(output)
            if loss is not None:
                self.loss_error = float(np.maximum(loss, self.loss_error or 0))
            self.gradient_error = float(np.maximum(gradient, self.gradient_error or 0))


class Host:
    """The meter of the CPU: it waits for work to end, and measures memory."""

    def synchronize(self, output: Any = None) -> None:
        """Wait for queued work, including the work that computes `output`."""

    def capacity(self) -> int:
        """The device's total memory, in bytes."""
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def start_peak(self) -> int:
        """Empty the caches, restart the peak, and return the bytes in use."""
        transduct.trim()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Linux's command to reset VmHWM.
        return self.peak()

    def peak(self) -> int:
        """The most bytes resident since `start_peak`."""
        # VmHWM is the peak of the resident memory, in KiB.
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _time(contender: Contender, meter: Host) -> tuple[float, Any]:
    meter.synchronize()
    start = time.perf_counter()
    output = contender.step()
    meter.synchronize(output)
    return time.perf_counter() - start, output


def measure(
    contenders: Sequence[Contender], repeats: int, meter: Host, patience: float = 5
) -> list[Result]:
    """Takes memory from a cold first step, and times from `repeats` more after one to warm up.

    The errors are the worse of the first step's and the last one's. A contender whose first step
    takes more than `patience` seconds is not run again.
    """
    results, quick = [], []
    for contender in contenders:
        contender.reset()
        before = meter.start_peak()
        seconds, output = _time(contender, meter)
        result = Result(contender.name, max(meter.peak() - before, 0))
        result.check(contender, output)
        del output
        if seconds > patience:
            result.seconds.append(seconds * contender.scale)
        else:
            quick.append((contender, result))
        results.append(result)
    for turn in range(repeats + 1):
        for contender, result in quick:
            contender.reset()
            seconds, output = _time(contender, meter)
            if turn == repeats:
                result.check(contender, output)
            del output
            if turn > 0:
                result.seconds.append(seconds * contender.scale)
    return results
