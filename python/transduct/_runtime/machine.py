"""What this build is, and what it runs on."""

import os
import platform
import re
from pathlib import Path

from transduct import _core


def is_torch_requested() -> bool:
    """Whether TRANSDUCT_KERNELS asks for PyTorch's operators on every device."""
    value = os.environ.get("TRANSDUCT_KERNELS")
    if value and value != "torch":
        raise ValueError(f"TRANSDUCT_KERNELS is {value!r}, but must be 'torch', or empty")
    return bool(value)


def _describe_routes() -> dict[str, str]:
    """Which devices use our kernels, and which PyTorch's operators. It avoids importing PyTorch."""
    others = "ROCm, npu, xpu, xla and any other device"
    if is_torch_requested():
        return {"our_kernels": "none (TRANSDUCT_KERNELS=torch)", "torch_operators": "every device"}
    if _core.built_with_cuda():
        return {"our_kernels": "cpu, NVIDIA's cuda", "torch_operators": others}
    return {"our_kernels": "cpu", "torch_operators": f"cuda, {others}"}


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
        **_describe_routes(),
    }
