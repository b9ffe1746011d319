"""Chooses the dtype in which the encoder computes."""

import os
from typing import Any, NamedTuple

import torch

from transduct._torch_internals import cpu_has_bfloat16

DTYPES = ("auto", "float32", "bfloat16", "float16", "int8")

# A narrower encoder spends its time outside the matrix products, so fewer bits would gain nothing.
_NARROWEST_REDUCED = 512


class Precision(NamedTuple):
    name: str  # The dtype of the large matrix products: one of `DTYPES`, but never "auto".
    activations: torch.dtype  # The dtype of everything else in the encoder.


def _onednn_uses_bfloat16() -> bool:
    """Whether the CPU has bfloat16, and no environment variable keeps oneDNN from using it."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    # These limits allow wide vectors, but not the bfloat16 instructions of AVX-512.
    is_held_back = limit.upper() in ("AVX512_CORE", "AVX512_CORE_VNNI", "AVX2_VNNI_2")
    return torch.backends.mkldnn.is_available() and cpu_has_bfloat16() and not is_held_back


def has_onednn_kernels(device: torch.device) -> bool:
    """Whether the layers of `linear.py` suit the device: an x86 CPU, from AVX2 on."""
    is_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and is_avx and torch.backends.mkldnn.is_available()


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        return _onednn_uses_bfloat16()
    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # A device that has no such function is taken to lack bfloat16.
    return bool(getattr(getattr(torch, device.type, None), "is_bf16_supported", bool)())


def dtype_name(dtype: str | torch.dtype, device: torch.device) -> str:
    """The dtype's name in `DTYPES`. Raises ValueError if it is unknown, or the device lacks it."""
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    if name == "int8" and not has_onednn_kernels(device):
        raise ValueError(f"dtype int8 needs an x86 CPU with AVX2, and this {device.type} is none")
    return name


def choose_precision(name: str, device: torch.device, encoder_config: Any) -> Precision:
    """For a wide encoder, "auto" is the first that the device has of bfloat16, int8 and float32."""
    fastest_float = "bfloat16" if has_bfloat16(device) else "float32"
    if name == "auto":
        if encoder_config.hidden_size < _NARROWEST_REDUCED:
            name = "float32"
        else:
            name = (
                "int8"
                if has_onednn_kernels(device) and fastest_float == "float32"
                else fastest_float
            )
    return Precision(name, getattr(torch, fastest_float if name == "int8" else name))
