"""The public `Communicator`. It checks its arguments, and leaves the work to `_core.Engine`."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from transduct import _core
from transduct._comm.message import export, int32
from transduct._runtime.arguments import real
from transduct._runtime.process_exit import (
    before_streams_finish,
    finish_at_child_exit,
    has_child_failed,
    watch_for_failure,
)
from transduct._runtime.stream import Stream, native_stream, parse_device


class _OpenGroup(threading.local):
    """The calls of this thread's open `group()` block, or None outside such a block."""

    operations: list[_core.Operation] | None = None


class Communicator:
    """One rank's end of a job whose ranks send one another arrays. Any thread may use it.

    Returns once all `size` ranks have arrived at `rendezvous`: a path, which serves as a name on
    this host and is never created, or "tcp://host:port", where rank 0 listens. Without those three
    arguments, they come from the variables that torchrun, mpirun or srun has set.

    Args:
        timeout: Seconds for which set-up, or a transfer that its stream has reached, may stand
            still.
        name: Tells apart communicators that meet at one place.
        device: Where this rank's arrays and streams are: "cpu", "cuda" or "cuda:<index>".
        token: The job's secret, which ranks on different hosts need. By default TRANSDUCT_TOKEN.
    """

    def __init__(
        self,
        rank: int | None = None,
        size: int | None = None,
        rendezvous: str | os.PathLike[str] | None = None,
        timeout: float | timedelta = 300.0,
        *,
        name: str = "",
        device: Any = "cpu",
        token: str = "",
    ) -> None:
        if not (rank is None) == (size is None) == (rendezvous is None):
            raise ValueError("give all of rank, size and rendezvous, or none of them")
        place = os.fspath(rendezvous) if isinstance(rendezvous, os.PathLike) else rendezvous
        texts = {"rendezvous": "" if place is None else place, "name": name, "token": token}
        for argument, text in texts.items():
            if not isinstance(text, str):
                raise TypeError(f"{argument} must be a string, not {type(text).__name__}")
        if isinstance(timeout, timedelta):
            timeout = timeout.total_seconds()
        # If `place` is None, the extension reads it, the rank and the size from the environment.
        self._engine = _core.Engine.meet(
            0 if rank is None else int32(rank, "rank"),
            0 if size is None else int32(size, "size"),
            place,
            name,
            token,
            real(timeout, "timeout"),
            *parse_device(device),
        )
        self._group = _OpenGroup()
        _open.add(self)
        finish_at_child_exit()
        watch_for_failure()

    @property
    def name(self) -> str:
        """The `name` that it was made with."""
        return self._engine.name()

    @property
    def rank(self) -> int:
        """This process's rank, from 0."""
        return self._engine.rank()

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._engine.size()

    @property
    def device(self) -> str:
        """Where this rank's arrays and streams are: "cpu" or "cuda:<index>"."""
        return self._engine.device()

    @property
    def timeout(self) -> float:
        """The seconds for which set-up or a transfer may stand still."""
        return self._engine.timeout()

    def send(self, array: Any, dest: int, stream: Stream | None = None, *, tag: int = 0) -> None:
        """Send the elements of `array`, in row-major order, after the earlier work of `stream`.

        Later work may reuse the array, which is kept alive. With no stream, the call blocks until
        then. Messages between two ranks match in the order of the calls, across all streams.
        """
        self._post(True, array, int32(dest, "dest"), stream, tag)

    def recv(self, array: Any, source: int, stream: Stream | None = None, *, tag: int = 0) -> None:
        """Fill `array` with the next message from `source`, after the earlier work of `stream`.

        If its count, dtype or tag is not the sender's, the array stays as it was, the message is
        dropped, and the call or the queued work fails with a RuntimeError.
        """
        self._post(False, array, int32(source, "source"), stream, tag)

    @contextlib.contextmanager
    def group(self) -> Iterator[None]:
        """Queue this thread's calls in the block at its end, and let them progress together.

        An exchange then can't deadlock, and a rank may send to itself. The end waits for the calls
        that have no stream. If the block raises, none of its calls is queued. Groups nest.

        The end raises ValueError, and queues nothing, if the array of a receive overlaps that of a
        send, or that of a receive from another rank.
        """
        outer = self._group.operations
        operations: list[_core.Operation] = []
        self._group.operations = operations
        try:
            yield
        finally:
            self._group.operations = outer
        if outer is None:
            self._engine.submit(operations)
        else:
            outer += operations

    def check(self) -> None:
        """Raise the failures of queued work that nobody has seen yet, as one. It does not wait."""
        self._engine.check()

    def abort(self) -> None:
        """Fail all pending and later transfers, here and at the peers' ends."""
        self._engine.abort()

    def close(self) -> None:
        """Wait for the queued transfers, leave the job, and raise a failure that nobody has seen.

        Messages that were sent can still be received. Deleting the communicator closes it, and so
        does the end of the program or of a `with` block, where after an exception queued transfers
        fail at once.
        """
        self._engine.close(True)  # True lets the queued transfers finish.

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._engine.close(kind is None)

    def __del__(self) -> None:
        # From Python 3.13 on, a child drops its exception's variables before its finalizers run.
        if has_child_failed() and hasattr(self, "_engine"):
            self._engine.close(False)

    def __repr__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        return f"<transduct.Communicator{name}: rank {self.rank} of {self.size} on {self.device}>"

    def _post(self, sending: bool, array: Any, peer: int, stream: Stream | None, tag: int) -> None:
        native = native_stream(stream)
        exported, dtype = export(array, sending, blocking=native is None)
        operation = self._engine.prepare(sending, exported, dtype, peer, int32(tag, "tag"), native)
        if stream is not None and (key := id(stream)) not in _streams:
            _streams[key] = weakref.ref(stream, functools.partial(_before_stream_is_deleted, key))
        if self._group.operations is None:
            self._engine.submit([operation])
        else:
            self._group.operations.append(operation)


_open: weakref.WeakSet[Communicator] = weakref.WeakSet()
_streams: dict[int, weakref.ref[Stream]] = {}  # Those that have been given a transfer, by `id`.


def _before_stream_is_deleted(key: int, _stream: object) -> None:
    """Do as `Communicator.__del__` does, since the deletion waits for the stream's transfers."""
    del _streams[key]
    if has_child_failed():
        _close_all(True)


@before_streams_finish
def _close_all(failed: bool) -> None:
    """Close the open communicators at exit. After an uncaught exception, fail their transfers.

    The streams' queued calls could otherwise be behind a transfer that never ends.
    """
    with contextlib.ExitStack() as closing:  # The rest are closed even if one raises.
        for communicator in _open:
            closing.callback(communicator._engine.close, not failed)
