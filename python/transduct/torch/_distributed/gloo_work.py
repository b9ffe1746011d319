"""The Work of a CPU message that goes through Gloo.

Gloo's own Work is not enough. Only a wait shows that a message has ended, only one thread may make
that wait, and a wait that times out breaks all the group's connections. A long message also needs
its receiver to take a second step. So each message is awaited exactly once: by its caller, if that
blocks, or else by a thread that is started for it. Any other wait or poll looks at that outcome.
"""

import _thread
import contextlib
import sys
import threading
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from transduct import _core
from transduct._torch_internals import timeout_of
from transduct.torch._distributed.gloo_message import GlooMessage
from transduct.torch._distributed.work import MessageWork, name_departures

_FOREVER = timedelta(days=3650)
_SHORTEST_WAIT = timedelta(milliseconds=1)
_SECONDS_TO_CLAIM = 0.005  # A receive's caller has this long to wait for it before a thread does.
_SECONDS_TO_WAKE = 0.3  # The longest that `stop` waits for the threads to end.
_MOST_SHORT_RECEIVES_IN_THREADS = 64


class GlooTransfer:
    """A message that has been started, and the outcome of the one wait for it."""

    def __init__(self, message: GlooMessage, matcher: _core.Matcher) -> None:
        # The message holds Gloo's sockets open, so it is dropped when it ends.
        self._message: GlooMessage | None = message
        self._matcher = matcher  # It serves only to name, in an error, the ranks that have left.
        self._step: dist.Work | None = None
        self.peer, self.is_long = message.peer, message.is_long
        self.error: RuntimeError | None = None
        self.ended = False
        # This is locked until the message ends. It stands for an Event, which is slow to make.
        self._running = threading.Lock()
        self._running.acquire()
        self.claim = threading.Lock()  # The thread that takes this must call `wait`.

    def wait(self, timeout: timedelta) -> None:
        """Wait in this thread for each step of the message, and keep any failure in `error`."""
        message = self._message
        assert message is not None
        try:
            for self._step in message.steps():
                self._step.wait(timeout)
            self.peer = message.peer
            if (problem := message.problem()) is not None:
                self.error = RuntimeError(problem)
        except RuntimeError as error:
            name_departures(error, self._matcher)
            self.error = self.error or error.with_traceback(None)
        except BaseException:
            self.error = RuntimeError("a message through Gloo: a wait was interrupted")
            raise
        finally:
            self._message = self._step = None
            self.ended = True
            self._running.release()

    def ends_within(self, timeout: timedelta) -> bool:
        """Wait for the end of another thread's `wait`. False if `timeout` passes first."""
        if not self.ended and self._running.acquire(timeout=max(timeout.total_seconds(), 0)):
            self._running.release()
        return self.ended

    def give_up(self, reason: str) -> None:
        """End another thread's wait by letting Gloo time out, which breaks the connections."""
        # A step may succeed first, so this goes on until the current step is one that has failed.
        broken = None
        while not self.ended and (broken is None or self._step is not broken):
            if (step := self._step) is None:
                time.sleep(0)  # The thread has yet to begin.
                continue
            self.error = RuntimeError(f"a message through Gloo: {reason}")
            try:
                step.wait(_SHORTEST_WAIT)
            except RuntimeError:
                broken = step


class WaitThreads:
    """Starts threads to wait for those of a group's transfers that no caller blocks on."""

    def __init__(self) -> None:
        self._awaited: set[GlooTransfer] = set()
        self._unclaimed: set[GlooTransfer] = set()  # Receives that nobody waits for yet.
        self._timer = threading.Lock()  # This is held while `_start_unclaimed` runs.
        self.stopped = False

    def claim(self, transfer: GlooTransfer) -> bool:
        """Return True only to the first caller, who must then wait for `transfer`."""
        self._unclaimed.discard(transfer)
        return transfer.claim.acquire(blocking=False)

    def start(self, transfer: GlooTransfer) -> bool:
        """Have a new thread wait for `transfer`. Return False if it is claimed already."""
        if self.stopped or not self.claim(transfer):
            return False
        self._awaited.add(transfer)
        try:
            # Unlike `threading.Thread`, this is safe in a finalizer.
            _thread.start_new_thread(self.wait, (transfer, _FOREVER))
        except RuntimeError:  # The process can have no more threads.
            self._awaited.discard(transfer)
            transfer.claim.release()
            raise
        return True

    def start_soon(self, receive: GlooTransfer) -> None:
        """Have a thread wait for a receive, unless its caller waits at once, as most do.

        A long message moves only once its receive is awaited, so a long receive always gets a
        thread. A short receive holds its sender up only if a long message was sent to it by
        mistake, so only a limited number of short ones do.
        """
        pending = len(self._awaited) + len(self._unclaimed)
        if not receive.is_long and pending >= _MOST_SHORT_RECEIVES_IN_THREADS:
            return
        self._unclaimed.add(receive)
        if self._timer.acquire(blocking=False):
            try:
                _thread.start_new_thread(self._start_unclaimed, ())
            except RuntimeError:  # With no thread to spare, the receive goes on when it is awaited.
                self._timer.release()

    def wait(self, transfer: GlooTransfer, timeout: timedelta) -> None:
        """Wait in this thread for a transfer that it has claimed."""
        self._awaited.add(transfer)
        try:
            transfer.wait(_SHORTEST_WAIT if self.stopped else timeout)
        finally:
            self._awaited.discard(transfer)

    def start_long_receives(self, but: GlooTransfer) -> None:
        """Give the other long receives their threads at once, before a wait for `but`.

        The peer of that wait may first need to finish a long send to this rank.
        """
        for receive in self._unclaimed.copy():
            if receive.is_long and receive is not but:
                self.start(receive)

    def stop(self) -> None:
        """Fail the pending transfers, and wait briefly for their threads to end.

        A thread that came back from Gloo while the interpreter exits would crash the process.
        """
        self.stopped = True
        self._unclaimed.clear()
        for transfer in self._awaited.copy():
            transfer.give_up("the process group has ended")
        deadline = time.monotonic() + _SECONDS_TO_WAKE
        while (self._awaited or self._timer.locked()) and time.monotonic() < deadline:
            time.sleep(_SHORTEST_WAIT.total_seconds())

    def _start_unclaimed(self) -> None:
        """Run on a timer thread, and start a wait for each receive that is still unclaimed."""
        while True:
            time.sleep(_SECONDS_TO_CLAIM)
            # If no thread can be started, the receive goes on when its caller waits.
            with contextlib.suppress(RuntimeError):
                for receive in self._unclaimed.copy():
                    self.start(receive)
            self._timer.release()
            if self.stopped or not self._unclaimed or not self._timer.acquire(blocking=False):
                return


class GlooWork(MessageWork):
    """The Work of a CPU tensor's transfer through Gloo.

    `options` are Gloo's, which hold the group's timeout.
    """

    def __init__(self, transfer: GlooTransfer, threads: WaitThreads, options: Any) -> None:
        super().__init__()
        self._transfer, self._threads, self._options = transfer, threads, options

    def __del__(self) -> None:
        if not self._transfer.ended and not sys.is_finalizing():
            self._threads.start(self._transfer)  # Gloo drops a transfer along with its Work.

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Block until the end.

        If `timeout` passes, this raises and the transfer goes on. Without one, the group's timeout
        applies, and fails the transfer.
        """
        transfer, threads, limit = self._transfer, self._threads, timeout_of(self._options)
        threads.start_long_receives(but=transfer)
        if timeout and not threads.stopped:
            threads.start(transfer)
            if not transfer.ends_within(timeout):
                raise RuntimeError(f"a message through Gloo: wait timed out after {timeout}")
        elif threads.claim(transfer):
            threads.wait(transfer, limit)
        elif not transfer.ends_within(limit):
            transfer.give_up(f"timed out after {limit}")
        if transfer.error is not None:
            raise transfer.error
        return True

    def is_completed(self) -> bool:
        """Whether the transfer has ended, in success or failure."""
        # Only a wait shows that the message has ended, which it may have done long ago.
        if self._threads.start(self._transfer):
            self._transfer.ends_within(_SHORTEST_WAIT)
        return self._transfer.ended

    def is_success(self) -> bool:
        """Whether the transfer has not failed so far."""
        return self.exception() is None

    def exception(self) -> RuntimeError | None:
        """The transfer's failure, if it has failed."""
        return self._transfer.error

    def source_rank(self) -> int:
        """The sender's rank in the group, once the receive has ended."""
        return -1 if self._transfer.peer is None else self._transfer.peer
