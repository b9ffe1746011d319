"""Finishes queued work at exit, and lets a rank's peers tell a failure from an orderly end.

A child of multiprocessing may skip `atexit`, so there the same steps run as one of its finalizers.
"""

import atexit
import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from transduct import _core

Leave = Callable[[bool], None]  # Its argument says whether the process is ending in an exception.
_before_streams: list[Leave] = []
_child_failed = False  # See `watch_for_failure`.
_parents_error: BaseException | None = None  # What the parent was handling when it forked.
_process_with_work = 0  # The id of the last process that made a stream or a communicator.
# Queued calls may use a pool or a queue of multiprocessing, whose finalizers have 15 and 10.
_EXIT_PRIORITY = 20


class _LastThread(threading.Thread):
    """Runs its target once all other non-daemon threads have ended."""

    def run(self) -> None:
        while others := _other_threads():
            others[0].join()
        super().run()


def is_failing() -> bool:
    """Whether this thread is handling or unwinding an exception, other than a successful exit."""
    error = sys.exc_info()[1]
    if error is None or error is _parents_error:
        return False
    return not isinstance(error, SystemExit) or error.code not in (None, 0)


def finish_at_child_exit() -> None:
    """Note that this process may queue work. The exit of any other child is left as it is."""
    global _process_with_work
    _process_with_work = os.getpid()


def _is_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def watch_for_failure() -> None:
    """In a child of multiprocessing, note an exception that its target lets out.

    From Python 3.13 on, that exception is gone when the finalizers run. So this looks for it at
    each line of the one function that calls the target and handles the exception.
    """
    if hasattr(sys, "monitoring") and _is_child():
        _monitor(vars(sys)["monitoring"], sys.modules["multiprocessing.process"].BaseProcess)


@functools.cache
def _monitor(monitoring: Any, process_class: Any) -> None:
    def look(_code: object, _line: int) -> None:
        global _child_failed
        _child_failed = _child_failed or is_failing()

    # Python sets the other ids aside for debuggers, coverage, profilers and optimizers.
    for tool in (3, 4):
        if monitoring.get_tool(tool) is None:
            monitoring.use_tool_id(tool, "transduct")
            monitoring.register_callback(tool, monitoring.events.LINE, look)
            monitoring.set_local_events(
                tool, process_class._bootstrap.__code__, monitoring.events.LINE
            )
            return


def has_child_failed() -> bool:
    """Whether `watch_for_failure` has seen this process's exception."""
    return _child_failed


def call_at_exit(owner: object, leave: Leave) -> None:
    """Call `leave`, a method of `owner`, when the process ends, if `owner` still lives."""
    import multiprocessing.util

    watch_for_failure()
    method = weakref.WeakMethod(leave)
    multiprocessing.util.Finalize(owner, _at_exit, (method,), exitpriority=_EXIT_PRIORITY)


def before_streams_finish(leave: Leave) -> Leave:
    """Call `leave` when this process or a child of it ends, before the wait for the streams."""
    # The extension has registered that wait already, and `atexit` goes from last to first.
    atexit.register(lambda: leave(_has_failed()))
    _before_streams.append(leave)
    return leave


def _has_failed() -> bool:
    """Whether an exception is ending the process.

    Python keeps the last exception that it printed. But a prompt or a notebook, which sets `ps1`,
    goes on after one, and a child of multiprocessing may have inherited it.
    """
    was_uncaught = hasattr(sys, "last_value") and not (hasattr(sys, "ps1") or _is_child())
    return was_uncaught or has_child_failed() or is_failing()


def _at_exit(method: "weakref.WeakMethod[Leave]") -> None:
    if (leave := method()) is not None:
        _after_other_threads(leave)


def _after_other_threads(leave: Leave) -> None:
    failed = _has_failed()
    if _other_threads():
        # Other threads may still be sending. Joining them here could hang, because a child of
        # multiprocessing stops its idle thread pools only after this function has returned.
        _LastThread(target=leave, args=(failed,), daemon=False).start()
    else:
        leave(failed)


def _other_threads() -> list[threading.Thread]:
    return [
        thread
        for thread in threading.enumerate()
        if thread.is_alive()
        and not (thread.daemon or isinstance(thread, _LastThread))
        and thread is not threading.current_thread()
    ]


def _finish_streams(failed: bool) -> None:
    with contextlib.ExitStack() as steps:  # They run from last to first, even if one raises.
        steps.callback(_core.wait_for_queued_calls)
        for leave in _before_streams:
            steps.callback(leave, failed)


def _at_child_exit() -> None:
    if _is_child() and _process_with_work == os.getpid():
        _after_other_threads(_finish_streams)


@functools.cache
def _watch_children(util: Any) -> None:
    def watch(_module: object) -> None:
        util.Finalize(None, _at_child_exit, exitpriority=_EXIT_PRIORITY)

    watch(_core)  # This process may itself be a child.
    util.register_after_fork(_core, watch)  # A child drops the finalizers that it inherits.


def _watch_if_multiprocessing_is_used() -> None:
    if util := sys.modules.get("multiprocessing.util"):  # Importing it would slow our own import.
        _watch_children(util)


def _note_parents_error() -> None:
    global _parents_error
    _parents_error = sys.exc_info()[1]


_watch_if_multiprocessing_is_used()
os.register_at_fork(before=_watch_if_multiprocessing_is_used, after_in_child=_note_parents_error)
