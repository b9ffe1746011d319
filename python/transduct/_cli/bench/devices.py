"""Finding the device that `--device` names, and its clock and memory meter."""

import importlib
import importlib.util
import sys
from typing import Any

import torch

from transduct._arrays.route import uses_torch_operators
from transduct._cli.bench.measure import Host
from transduct._torch_internals import start_lazy_backend


class Gpu(Host):
    """The meter of an accelerator for which PyTorch keeps memory statistics."""

    def __init__(self, device: str | torch.device = "cuda") -> None:
        self._device = torch.device(device)
        self._module: Any = getattr(torch, self._device.type)

    def synchronize(self, output: Any = None) -> None:
        self._module.synchronize(self._device)

    def capacity(self) -> int:
        return int(self._module.mem_get_info(self._device)[1])

    def start_peak(self) -> int:
        self._module.reset_peak_memory_stats(self._device)
        return int(self._module.memory_allocated(self._device))

    def peak(self) -> int:
        return int(self._module.max_memory_allocated(self._device))


class OtherDevice(Host):
    """The meter of any other device, such as the lazy XLA. It measures the host's memory."""

    def synchronize(self, output: Any = None) -> None:
        if isinstance(output, tuple):
            for part in output:
                self.synchronize(part)
        elif isinstance(output, torch.Tensor) and output.numel() > 0:
            # Reading one value makes a lazy device compute the tensor, and waits for it.
            output.detach()[(0,) * output.ndim].item()


def meter_of(device: str | torch.device) -> Host:
    """The clock and the memory meter of a device."""
    kind = torch.device(device).type
    if kind == "cpu":
        return Host()
    keeps_count = hasattr(getattr(torch, kind, None), "max_memory_allocated")
    return Gpu(device) if keeps_count else OtherDevice()


def open_device(device: str) -> dict[str, str]:
    """Load a device's plug-in, such as torch_npu. Returns its `route`, and its name as `gpu`."""
    kind = device.partition(":")[0]
    if kind == "lazy":
        start_lazy_backend()
    elif kind.isidentifier() and importlib.util.find_spec(f"torch_{kind}") is not None:
        importlib.import_module(f"torch_{kind}")
    try:
        probe = torch.zeros(1, device=device)
        probe.cpu()
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]  # Its first sentence.
        if kind in ("npu", "xla") and f"torch_{kind}" not in sys.modules:
            cause = f"torch_{kind} is not installed"
        raise RuntimeError(f"--device {device}: PyTorch can't use it: {cause}") from error
    facts = {"route": "PyTorch's operators" if uses_torch_operators(probe) else "our kernels"}
    if not probe.is_cpu:
        module: Any = getattr(torch, kind, None)
        has_name = hasattr(module, "get_device_name")
        facts["gpu"] = module.get_device_name(probe.device) if has_name else device
    return facts
