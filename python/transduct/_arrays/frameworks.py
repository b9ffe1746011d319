"""Lets the C++ extension work on any framework's arrays, without linking to a framework.

A `Framework` turns an input into a `_core.View` (address, dtype, shape, strides and device),
normally without a copy. It also allocates the results as that framework's arrays, and says which
CUDA stream or threads to run on. `choice.py` picks one for each call.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from transduct import _core

_DLPACK_CUDA = (2, 13)  # Device and managed memory.
_DLPACK_VERSION = (1, 0)
LEGACY_STREAM = 1  # DLPack's and CUDA's name for stream 0.


def is_instance(array: object, module: str, name: str) -> bool:
    """Whether `array` is a `module.name`, without importing the module."""
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


def on_cuda(array: Any) -> bool:
    """Whether `array` says, through DLPack, that it is on a CUDA device."""
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _DLPACK_CUDA


def refuse_jax_tracer(array: Any, name: str) -> None:
    """A tracer has no data to read."""
    if is_instance(array, "jax.core", "Tracer"):
        raise TypeError(
            f"{name} is being traced by JAX; use transduct.jax, or call this loss outside jit, "
            "grad and vmap"
        )


def capsule_of(array: Any, name: str, written: bool = False, **order: int) -> object:
    """`array`'s DLPack capsule, versioned if possible, since only those can be read-only.

    `order` is empty, or gives the consumer's `stream`. With `written`, a read-only array raises.
    """
    try:
        capsule = array.__dlpack__(max_version=_DLPACK_VERSION, **order)
    except (TypeError, ValueError, NotImplementedError, BufferError):
        # The producer is older than DLPack 1.0, or knows the keyword and refuses it.
        capsule = array.__dlpack__(**order)
    if written and not _core.View.is_writable(capsule):
        raise ValueError(f"{name} is read-only")
    return capsule


class Framework:
    """How one call reads and allocates arrays. This base class returns NumPy arrays."""

    cuda_stream = 0  # A `cudaStream_t`. 0 is CUDA's default stream.
    torch_threads = 0  # How many of PyTorch's threads to run on. 0 selects our own threads.
    allows_tf32 = False  # Whether the fused loss may round float32 factors to TF32 on CUDA.
    stage_range: Callable[[str], object] | None = None  # Makes a profiler's range from its name.

    def execution(self) -> _core.Execution:
        """The stream or the threads that a call on these arrays runs on."""
        return _core.Execution(
            cuda_stream=self.cuda_stream,
            torch_threads=self.torch_threads,
            stage_range=self.stage_range,
        )

    def needs_torch_operators(self, logits: Any) -> bool:
        """Whether our kernels can't serve these logits, so that `_loss/tiled` must."""
        return False

    def view(self, array: Any, name: str) -> _core.View:
        """A view of an input, which may also be another framework's array, or a list."""
        if is_instance(array, "torch", "Tensor"):
            array = array.detach().resolve_neg()  # DLPack would drop a negated view's sign.
        if isinstance(array, np.ndarray):
            if not _is_plain(array):
                array = np.array(array, array.dtype.newbyteorder("="))
            return _numpy_view(array, name)
        if isinstance(array, list | tuple):
            try:
                values = np.array(array)
            except ValueError as error:
                raise ValueError(f"{name} has rows of different lengths; pad them") from error
            # NumPy makes an empty list float64, which the checks of integers would refuse.
            return _numpy_view(values if values.size else values.astype(np.int64), name)
        return self._dlpack_view(array, name, written=False)

    def _dlpack_view(self, array: Any, name: str, written: bool) -> _core.View:
        refuse_jax_tracer(array, name)
        if not hasattr(array, "__dlpack__"):
            raise TypeError(f"{name} must be an array, not {type(array).__name__}")
        order = {"stream": self.cuda_stream or LEGACY_STREAM} if on_cuda(array) else {}
        return _core.View.from_dlpack(name, capsule_of(array, name, written, **order))

    def optional_view(self, array: Any, name: str) -> _core.View | None:
        """A view of an input that may be None."""
        return None if array is None else self.view(array, name)

    def integer_views(
        self, targets: Any, logit_lengths: Any, target_lengths: Any, windows: Any
    ) -> _core.IntegerViews:
        """Views of the integer inputs that every loss takes."""
        return _core.IntegerViews(
            targets=self.view(targets, "targets"),
            logit_lengths=self.view(logit_lengths, "logit_lengths"),
            target_lengths=self.view(target_lengths, "target_lengths"),
            windows=self.optional_view(windows, "windows"),
        )

    def output_view(self, array: Any, name: str) -> _core.View:
        """A view of an array that the call will write. Raises if that can't be done in place."""
        if isinstance(array, np.ndarray) and not (array.flags.writeable and _is_plain(array)):
            raise ValueError(f"{name} must be writeable, aligned and in native byte order")
        if isinstance(array, list | tuple) or is_instance(array, "jax", "Array"):
            raise TypeError(f"{name} must be an array that can be written in place")
        is_tensor = is_instance(array, "torch", "Tensor")
        if is_tensor and array.is_neg():  # `view` would show a copy of it.
            raise ValueError(f"{name} is a negated view, which can't be written; use resolve_neg")
        if is_tensor or isinstance(array, np.ndarray):
            return self.view(array, name)
        return self._dlpack_view(array, name, written=True)

    def mark_written(self, array: Any) -> None:
        """Let autograd know, so that a graph that saved the old values refuses to use the new."""
        if is_instance(array, "torch", "Tensor"):
            sys.modules["torch"].autograd.graph.increment_version(array)

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        """An uninitialised array on the call's device. Host memory comes from our pool."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return _core.host_bytes(size).view(dtype).reshape(shape)

    def answer(self, *arrays: Any) -> tuple[Any, ...]:
        """Convert finished results, which `empty` made, to the arrays that the caller gets."""
        return arrays


def _is_plain(array: np.ndarray[Any, Any]) -> bool:
    return array.flags.aligned and array.dtype.isnative


def _numpy_view(array: np.ndarray[Any, Any], name: str) -> _core.View:
    # Not through DLPack, by which NumPy exports no bfloat16. A `View` takes the name for errors, an
    # owner to keep alive, the address, the dtype, the shape, the strides in elements (none means
    # row-major), and the CUDA device's index (-1 means the host).
    strides = [stride // max(array.itemsize, 1) for stride in array.strides]
    return _core.View(name, array, array.ctypes.data, array.dtype.name, array.shape, strides, -1)
