"""One line that puts the arrays of NumPy, PyTorch or CuPy on `transduct.default_allocator`."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import weakref
from typing import Any

import numpy as np

from transduct import _core
from transduct._memory.allocator import default_allocator
from transduct._runtime.stream import Stream

__all__ = ["install_cupy", "install_numpy", "install_torch"]


def install_numpy() -> contextlib.AbstractContextManager[object]:
    """Allocate the data of new NumPy arrays from `transduct.default_allocator`.

    The call takes effect at once, and NumPy keeps the setting for each thread. In a `with`
    statement, the earlier allocator is put back at the end.
    """
    package = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"
    # The capsule with the function pointers of NumPy's C interface, which we don't link against.
    table = importlib.import_module(f"{package}._multiarray_umath")._ARRAY_API
    undo = contextlib.ExitStack()
    previous = _core.set_numpy_handler(table, None)  # None selects ours.
    undo.callback(_core.set_numpy_handler, table, previous)
    return undo


def install_torch() -> None:
    """Replace PyTorch's CUDA allocator, `record_stream` and `empty_cache` included.

    Call it before PyTorch starts CUDA. PyTorch's memory statistics, `cudnn.benchmark` and CUDA
    graphs then raise.
    """
    import torch

    if not _core.built_with_cuda() or not torch.backends.cuda.is_built():
        raise RuntimeError("install_torch needs CUDA builds of both transduct and PyTorch")
    if torch.cuda.is_initialized():
        raise RuntimeError("install_torch must be called before PyTorch starts CUDA")
    library = ctypes.CDLL(_core.__file__)

    def address(name: str) -> int | None:
        return ctypes.cast(library[f"transduct_torch_{name}"], ctypes.c_void_p).value

    pluggable = torch.cuda.memory.CUDAPluggableAllocator(
        _core.__file__, "transduct_torch_allocate", "transduct_torch_free"
    )
    # Without this PyTorch drops record_stream in silence.
    pluggable.allocator().set_record_stream_fn(address("record_stream"))
    pluggable.allocator().set_reset_fn(address("empty_cache"))
    torch.cuda.memory.change_current_allocator(pluggable)


def install_cupy() -> None:
    """Allocate CuPy's device memory from `transduct.default_allocator`, on the current stream."""
    import cupy

    # A wrapper lives, and keeps its CuPy stream alive, for as long as one of its blocks does.
    wrappers: weakref.WeakValueDictionary[tuple[int, int], Stream] = weakref.WeakValueDictionary()

    def allocate(nbytes: int) -> Any:
        index, current = cupy.cuda.get_device_id(), cupy.cuda.get_current_stream()
        stream = wrappers.get((index, current.ptr))
        if stream is None:
            stream = Stream.wrap(current, f"cuda:{index}")
            wrappers[index, current.ptr] = stream
        block = default_allocator(stream.device).allocate(nbytes, stream)
        # CuPy holds the block and its stream, and dropping them releases the block.
        memory = cupy.cuda.UnownedMemory(block.ptr, nbytes, (block, stream), index)
        return cupy.cuda.MemoryPointer(memory, 0)

    cupy.cuda.set_allocator(allocate)
