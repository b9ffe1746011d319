"""Streams and events."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from transduct import _core
from transduct._runtime.process_exit import finish_at_child_exit


def parse_device(device: Any) -> tuple[bool, int]:
    """Whether `device` is CUDA, and its index: -1 for the current one."""
    match = re.fullmatch(r"cpu(?::0)?|(cuda)(?::(\d{1,6}))?", str(device))
    if match is None:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:<index>', not {device!r}")
    return match[1] is not None, int(match[2] or -1)


def native_stream(stream: Stream | None) -> _core.Stream | None:
    """The extension's object for a `stream` argument."""
    if stream is None:
        return None
    if not isinstance(stream, Stream):
        raise TypeError(
            f"stream must be a transduct.Stream or None, not {type(stream).__name__}; "
            "Stream.wrap takes another library's CUDA stream"
        )
    return stream._native


class Event:
    """A point in a stream's order, made by `Stream.record`."""

    def __init__(self, native: _core.Event) -> None:
        self._native = native

    def done(self) -> bool:
        """Whether all work queued before this point has finished."""
        return self._native.done()

    def synchronize(self) -> None:
        """Block until done. Failures of that work stay with its stream."""
        self._native.synchronize()


class Stream:
    """An in-order queue of work on "cpu", "cuda" or "cuda:<index>". Any thread may use it.

    A host stream runs its work on a thread of its own, and waits for it when it is deleted.
    """

    def __init__(self, device: Any = "cpu") -> None:
        self._native = _core.Stream.create(*parse_device(device))
        finish_at_child_exit()

    @classmethod
    def wrap(cls, stream: Any, device: Any = None) -> Stream:
        """Wrap a PyTorch or CuPy stream, an object with `__cuda_stream__`, or a `cudaStream_t`.

        An object is kept alive. An integer handle, where 0 is CUDA's default stream, must outlive
        the result. `device` defaults to the stream's own if it tells, else to the current one.
        """
        index = -1  # The CUDA device's index, or -1 while it is unknown.
        if hasattr(stream, "cuda_stream"):  # PyTorch's.
            handle, index = stream.cuda_stream, stream.device.index
        elif hasattr(stream, "ptr") and hasattr(stream, "device_id"):  # CuPy's.
            handle, index = stream.ptr, stream.device_id
        elif hasattr(stream, "__cuda_stream__"):
            handle = stream.__cuda_stream__()[1]
        elif isinstance(stream, int) and not isinstance(stream, bool):
            handle = stream
        else:
            raise TypeError(f"stream must be a CUDA stream or its handle, not {stream!r}")
        if not 0 <= handle < 2**64:
            raise ValueError(f"stream is no CUDA handle: {handle}")
        if device is not None:
            cuda, named = parse_device(device)
            if not cuda or (named != index and min(named, index) >= 0):
                raise ValueError(f"device is {device}, which is not the CUDA device of the stream")
            index = max(index, named)
        wrapper = cls.__new__(cls)
        wrapper._native = _core.Stream.wrap(handle, index, stream)
        finish_at_child_exit()
        return wrapper

    @property
    def device(self) -> str:
        """Where its work runs: "cpu" or "cuda:<index>"."""
        return self._native.device()

    @property
    def cuda_handle(self) -> int | None:
        """The `cudaStream_t` of a CUDA stream, otherwise None."""
        return None if self.device == "cpu" else self._native.cuda_handle()

    @property
    def id(self) -> int:
        """Names the stream in an allocator's statistics and records, where 0 is no stream."""
        return self._native.id()

    def launch(self, fn: Callable[[], object]) -> None:
        """Queue `fn()`. What it raises is raised by the next `synchronize`; later work still runs.

        On a CUDA stream it must not call CUDA.
        """
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {type(fn).__name__}")
        self._native.launch(fn)

    def record(self) -> Event:
        """An event at this point of the stream."""
        return Event(self._native.record())

    def wait(self, event: Event) -> None:
        """Make later work wait for `event`. Only a CUDA stream given a host event blocks."""
        if not isinstance(event, Event):
            raise TypeError(f"event must be a transduct.Event, not {type(event).__name__}")
        self._native.wait(event._native)

    def synchronize(self) -> None:
        """Block until the queued work is done, and raise its first failure, once."""
        self._native.synchronize()

    def __repr__(self) -> str:
        return f"<transduct.Stream on {self.device}>"
