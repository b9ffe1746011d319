"""The stream-ordered allocator."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from transduct import _core
from transduct._memory.statistics import ACTIONS, AllocatorRecord, AllocatorStats, StreamStats
from transduct._runtime.stream import Stream, native_stream, parse_device

# The largest size_t. Larger sizes are clamped to it, so that the allocator refuses them itself.
_SIZE_MAX = 2**64 - 1

# DLPack's device types, and its numbers for streams.
_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_NO_STREAM, _LEGACY_STREAM = -1, 1


def _size(value: Any, name: str) -> int:
    try:
        size = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if size < 0:
        raise ValueError(f"{name} must not be negative, but is {size}")
    return min(size, _SIZE_MAX)


def _extent(array: Any, name: str, device: str) -> tuple[int, int]:
    """The address and the size of an array on `device`."""
    try:
        ptr, nbytes, found = _core.extent(array)
    except TypeError:
        raise TypeError(f"{name} must be a writable, contiguous array or buffer") from None
    if found != device:
        raise ValueError(f"{name} is on {found}, but the allocator is on {device}")
    return ptr, nbytes


class _Upstream:
    """Adapts the user's `upstream` function, which returns arrays, to the C++ allocator.

    The allocator deals only in addresses, so this object keeps each array alive until the allocator
    releases its address.
    """

    def __init__(self, make: Callable[[int], Any]) -> None:
        self.device = ""  # Allocator sets this, once the C++ allocator has named its device.
        self._make = make
        self._arrays: dict[int, Any] = {}

    def allocate(self, nbytes: int) -> int | None:
        """The address of a new array, or None if the upstream has no memory."""
        try:
            array = self._make(nbytes)
        except MemoryError:
            return None
        if array is None:
            return None
        ptr, size = _extent(array, "the result of upstream", self.device)
        if size < nbytes:
            raise ValueError(f"upstream gave {size} bytes, but was asked for {nbytes}")
        self._arrays[ptr] = array
        return ptr

    def release(self, ptr: int) -> None:
        del self._arrays[ptr]


class Block:
    """Memory from an `Allocator`, with a count of references for each stream.

    It keeps its allocator alive, and the streams that hold references. When it is deleted, it
    releases the references that are left. DLPack and `np.asarray` show it as uint8. Such an array
    must not be used after the last release.
    """

    def __init__(self, native: _core.Block) -> None:
        self._native = native

    @property
    def ptr(self) -> int:
        """Its address: a multiple of 256 unless it was adopted, and 0 for zero bytes."""
        return self._native.ptr()

    @property
    def nbytes(self) -> int:
        """The size that was asked for."""
        return self._native.nbytes()

    def share(self, stream: Stream | None) -> None:
        """Give `stream` a reference, and order it after the allocation if it is not already.

        `stream` does not wait for writes to the block. For that, make it wait for an event.
        """
        self._native.share(native_stream(stream))

    def release(self, stream: Stream | None = None) -> None:
        """Drop a reference of `stream`. Work that is queued there may still use the block."""
        self._native.release(native_stream(stream))

    def detach(self, stream: Stream | None) -> None:
        """Pass the references of `stream` to the host (None), so that the block can outlive it.

        When the block is freed, its memory goes to the device pool, and not to a stream's pool.
        """
        self._native.detach(native_stream(stream))

    def __dlpack_device__(self) -> tuple[int, int]:
        cuda, index = parse_device(self._native.device())
        return (_DLPACK_CUDA, index) if cuda else (_DLPACK_CPU, 0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """A writable array for `np.asarray`. Before NumPy 2.2.5, `from_dlpack`'s is read-only."""
        device = self._native.device()
        if device != "cpu":
            raise TypeError(f"the block is on {device}, which NumPy can't read")
        array = np.asarray(self._native.view())
        if dtype is not None and np.dtype(dtype) != array.dtype:
            raise TypeError("a block is uint8; use np.asarray(block).view(dtype)")
        return array.copy() if copy else array

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        view = self._native.view()
        device = self._native.device()
        if device != "cpu" and stream != _NO_STREAM:
            # CUDA's handle of the legacy default stream is 0.
            consumer = Stream.wrap(0 if stream in (None, _LEGACY_STREAM) else stream, device)
            # The consumer waits for the work so far of each stream that holds a reference.
            for holder in self._native.holders():
                if holder is not None:  # None is the host, which has no queued work.
                    consumer._native.wait(holder.record())
        return view.__dlpack__(**options)

    def __repr__(self) -> str:
        return f"<transduct.Block of {self.nbytes} bytes at {self.ptr:#x}>"


class Allocator:
    """A stream-ordered allocator for "cpu", "cuda" or "cuda:<index>". Any thread may call it.

    It hands memory to a stream only if every earlier use is ordered before that point of the
    stream, or is complete. A stream of None stands for the host.

    Args:
        limit: It reserves at most this many bytes, in whole pages. Under 128 MiB, host pages shrink
            to 1/64 of the limit or less.
        upstream: A function that supplies the memory. `upstream(nbytes)` returns a contiguous array
            on the device, or None if it has no memory. Idle arrays are dropped before it is asked
            for more. It runs with no lock held, so it may release blocks of this allocator. Threads
            take turns at it, but one that has waited two seconds for a turn to end goes ahead.
    """

    def __init__(
        self,
        device: Any = "cpu",
        limit: int | None = None,
        *,
        upstream: Callable[[int], Any] | None = None,
    ) -> None:
        cuda, index = parse_device(device)
        most = _SIZE_MAX if limit is None else _size(limit, "limit")
        if upstream is None:
            self._native = _core.Allocator.create(cuda, index, most, None, None)
        elif callable(upstream):
            source = _Upstream(upstream)
            self._native = _core.Allocator.create(
                cuda, index, most, source.allocate, source.release
            )
            source.device = self.device
        else:
            raise TypeError(f"upstream must be callable, not {type(upstream).__name__}")

    @property
    def device(self) -> str:
        """Where its memory is: "cpu" or "cuda:<index>"."""
        return self._native.device()

    def allocate(self, nbytes: int, stream: Stream | None = None) -> Block:
        """A block of at most 2**46 bytes for the later work of `stream`, which holds a reference.

        The call waits for pending releases only at the limit, or when the device is full. If there
        is still no room, it raises MemoryError.
        """
        return Block(self._native.allocate(_size(nbytes, "nbytes"), native_stream(stream)))

    def allocate_direct(self, nbytes: int) -> Block:
        """A block straight from the device pool, which it returns to. The host (None) holds it."""
        return Block(self._native.allocate_direct(_size(nbytes, "nbytes")))

    def adopt(
        self,
        array: Any,
        stream: Stream | None = None,
        *,
        deleter: Callable[[], object] | None = None,
    ) -> Block:
        """A block over a contiguous array, with one reference for `stream`.

        Once the block is released and its uses are complete, the allocator calls `deleter` and lets
        go of the array. It does so within some call of its own, at the latest `trim` or `stats`.
        """
        ptr, nbytes = _extent(array, "array", self.device)
        if deleter is not None and not callable(deleter):
            raise TypeError(f"deleter must be callable, not {type(deleter).__name__}")

        # The default argument keeps the array alive for as long as the allocator holds `delete`.
        def delete(kept: object = array) -> None:
            if deleter is not None:
                deleter()

        return Block(self._native.adopt(ptr, nbytes, delete, native_stream(stream)))

    def trim(self) -> None:
        """Return free memory to the system or the upstream, without waiting for any stream.

        The allocator keeps the memory that queued work may still use. It returns only the pages,
        or the upstream's allocations, that are wholly free.

        Unused virtual addresses are returned too. On CUDA, a reserved address range is returned
        only when all of it is free. On the host, the free addresses that follow a partly used page
        are kept, so that a larger block can use the rest of that page, unless `ulimit -v` is set.
        """
        self._native.trim()

    def stats(self) -> AllocatorStats:
        """Return the totals over all streams.

        A *recycle* is a release that drops one stream's last reference to a block. Its kind tells
        who may reuse the memory. The *birth stream* is the one whose pool the memory belongs to.

        Attributes:
            allocated, peak_allocated: Bytes in blocks with a reference, each rounded up to 256.
            reserved, peak_reserved: Bytes held from the system or the upstream.
            pending: Bytes that are released, but not yet back in their pool.
            adopted: Bytes of outside memory that `adopt` has taken and the allocator still holds.
            moved: Bytes of free pages that have been remapped to another address so far.
            allocations: The number of blocks allocated so far.
            birth_recycles: Recycles that freed a block on its birth stream, with every other use
                complete or ordered before that stream. The memory went straight back to its pool.
            borrow_recycles: Recycles that freed a block in the same way, but on another stream.
                That stream may reuse the memory until it goes back to the birth stream's pool.
            local_recycles: All other recycles, as when another stream still held a reference or
                could still be using the block. The releasing stream may not reuse it at once.
            homecomings: Blocks that went back to their pool after a borrow or a local recycle.
            waits, failures: Requests that waited for queued releases, and those that ran out of
                memory.
        """
        return AllocatorStats(*self._native.stats())

    def stream_stats(self) -> dict[int, StreamStats]:
        """Return the statistics of each stream that has a pool here, by `Stream.id`.

        The stream `None` has the id 0. A stream's entry may be removed once the stream has been
        destroyed and its pool is empty, but its counts stay in the totals of `stats`.

        Attributes:
            allocated, peak_allocated: Bytes in the live blocks that were allocated on the stream.
            cached: Free bytes in the stream's pool.
            borrowed: Bytes of other streams' pools that this stream has released and may reuse.
            allocations: The number of blocks allocated on the stream so far.
            birth_recycles, borrow_recycles, local_recycles: The stream's releases of its last
                reference to a block, after which the memory went back to the stream's own pool,
                could be borrowed from another's pool, or could not be reused yet. See `stats`.
        """
        return {fields[0]: StreamStats(*fields) for fields in self._native.stream_stats()}

    def start_recording(self, max_records: int = 1 << 20) -> None:
        """Start anew, with records for the present memory. The last `max_records` are kept.

        The records balance: `allocate` less `free` is `allocated`, `reserve` less `unreserve` is
        `reserved`, and each `allocate` or `share` has its `release`. They have no stack traces.
        While it records, every call takes the global lock.
        """
        self._native.start_recording(_size(max_records, "max_records"))

    def stop_recording(self) -> None:
        """Stop, and keep the records."""
        self._native.stop_recording()

    def records(self) -> list[AllocatorRecord]:
        """What has been recorded, oldest first."""
        return [AllocatorRecord(ACTIONS[action], *rest) for action, *rest in self._native.records()]

    def dump_snapshot(self, path: str | os.PathLike[str]) -> None:
        """Write the memory and the records to a file that PyTorch's memory viewer opens."""
        Path(path).write_bytes(self._native.snapshot())

    def __repr__(self) -> str:
        return f"<transduct.Allocator on {self.device}>"


def default_allocator(device: Any = "cpu") -> Allocator:
    """The process's own allocator for `device`, which the loss and the hooks use."""
    allocator = Allocator.__new__(Allocator)
    allocator._native = _core.Allocator.default(*parse_device(device))
    return allocator
