"""What this build is, and what it runs on."""

import platform
import re
from pathlib import Path

from transduct import _core


def describe_machine() -> dict[str, str | int]:
    """The facts that `transduct info` prints."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    if not _core.built_with_cuda():
        cuda = "not built (nvcc was not found, or was turned off)"
    elif count := _core.cuda_device_count():
        cuda = f"built, {count} device{'s' if count > 1 else ''}"
    else:
        cuda = "built, no device or driver found"
    return {
        "version": _core.version(),
        "cpu": model[1] if model else platform.machine(),
        "instruction_set": _core.instruction_set(),
        "threads": _core.num_threads(),
        "cuda": cuda,
    }
