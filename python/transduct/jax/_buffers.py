"""`Framework` classes through which the C++ extension works directly in XLA's buffers.

While JAX traces a call there is no data, and `Shapes` lets C++ check the call and size its outputs.
When XLA later runs our callback, `Buffers` or `CudaBuffers` gives C++ the real addresses.
"""

import ctypes
import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from transduct import _core
from transduct._arrays.frameworks import Framework, on_cuda

HOST = -1  # In place of a CUDA device's index.
_HUGE_PAGE = 2 << 20  # Bytes.


@dataclass(frozen=True)
class Region:
    """A row-major array in XLA's memory. It is valid until the callback that got it returns."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        """The size of the array."""
        return math.prod(self.shape) * self.dtype.itemsize

    def at(self, index: Sequence[int]) -> "Region":
        """The part at `index` of the leading axes. An axis of size 1 is broadcast."""
        part = self
        for position in index:
            offset = position if part.shape[0] > 1 else 0
            part = replace(part, shape=part.shape[1:])
            part = replace(part, address=part.address + offset * part.nbytes)
        return part


class Shapes(Framework):
    """Arrays without data, for a plan that only checks a call and tells its sizes."""

    def __init__(self, cuda_index: int) -> None:
        self.cuda_index = cuda_index

    def view(self, array: Any, name: str) -> _core.View:
        address = array.address if isinstance(array, Region) else 0
        return _core.View(name, (), address, array.dtype.name, array.shape, [], self.cuda_index)

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return Region(0, tuple(shape), np.dtype(dtype))


class Buffers(Shapes):
    """The memory of one run of a callback, on the CPU."""

    def __init__(self) -> None:
        super().__init__(HOST)

    def region(self, buffer: Any) -> Region:
        """Where one of XLA's buffers lies."""
        return Region(np.asarray(buffer).ctypes.data, tuple(buffer.shape), np.dtype(buffer.dtype))

    def view(self, array: Any, name: str) -> _core.View:
        # A `Region` is XLA's memory. Anything else is the scratch, a NumPy array from `empty`.
        reader = Shapes if isinstance(array, Region) else Framework
        return reader.view(self, array, name)

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return Framework.empty(self, shape, dtype)

    def prepare_output(self, output: Region) -> None:
        """Ask Linux for huge pages under a large output.

        XLA maps such an output afresh for each run, and the faults of small pages would take longer
        than the loss.
        """
        if output.nbytes >= 2 * _HUGE_PAGE:
            start = output.address - output.address % mmap.PAGESIZE
            size = output.address + output.nbytes - start
            madvise = ctypes.CDLL(None).madvise
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)

    def read(self, region: Region) -> bytes:
        """The contents of a small input."""
        return ctypes.string_at(region.address, region.nbytes)


class CudaBuffers(Buffers):
    """The memory of one run of a callback on a GPU, where the work goes to XLA's stream.

    XLA holds most of the card's memory, so `scratch` is one of the callback's outputs.
    """

    def __init__(self, cuda_index: int, cuda_stream: int, scratch: Any) -> None:
        self.cuda_index, self.cuda_stream = cuda_index, cuda_stream
        self._scratch = self.region(scratch)

    def region(self, buffer: Any) -> Region:
        view = _core.View.from_dlpack("buffer", buffer.__dlpack__())
        return Region(view.address, tuple(buffer.shape), np.dtype(buffer.dtype))

    def empty(self, shape: Sequence[int], dtype: str) -> Region:
        """The scratch, always at one address. A phase may therefore allocate only once."""
        wanted = Region(self._scratch.address, tuple(shape), np.dtype(dtype))
        if wanted.nbytes > self._scratch.nbytes:
            raise RuntimeError("the loss was traced for another kind of device than it runs on")
        return wanted

    def prepare_output(self, output: Region) -> None:
        """Device memory needs nothing."""

    def read(self, region: Region) -> bytes:
        """The contents of a small input. This waits for the stream."""
        driver, stream = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(self.cuda_stream)
        copy = ctypes.create_string_buffer(region.nbytes)
        source, size = ctypes.c_uint64(region.address), ctypes.c_size_t(region.nbytes)
        status = driver.cuMemcpyDtoHAsync_v2(copy, source, size, stream)
        if status == 0:
            status = driver.cuStreamSynchronize(stream)
        if status != 0:
            raise RuntimeError(f"reading a traced option from the GPU gave CUDA error {status}")
        return copy.raw


def possible_devices() -> list[Shapes]:
    """The kinds of device that a traced call may later run on."""
    has_cuda = _core.built_with_cuda() and jax.default_backend() == "gpu"
    return [Shapes(HOST), Shapes(0)] if has_cuda else [Shapes(HOST)]


def buffers_of(context: Any, scratch: Any) -> Buffers:
    """The `Buffers` for one run of a callback, on the device of its output `scratch`."""
    _, index = scratch.__dlpack_device__()
    return CudaBuffers(index, context.stream, scratch) if on_cuda(scratch) else Buffers()
