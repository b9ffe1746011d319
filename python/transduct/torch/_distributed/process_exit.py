"""How a rank leaves its groups, so that its peers can tell a failure from an orderly end."""

import multiprocessing.util
import sys
import threading
import weakref
from collections.abc import Callable


class _LastThread(threading.Thread):
    """Runs its target once all other non-daemon threads have ended."""

    def run(self) -> None:
        while others := _other_threads():
            others[0].join()
        super().run()


def is_failing() -> bool:
    """Whether this thread is handling or unwinding an exception, other than a successful exit."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None


def call_at_exit(owner: object, leave: Callable[[bool], None]) -> None:
    """Call `leave(failed)`, a method of `owner`, when the process ends, if `owner` still lives.

    This works in the children of multiprocessing too, which skip `atexit`.
    """
    multiprocessing.util.Finalize(owner, _at_exit, (weakref.WeakMethod(leave),), exitpriority=0)


def _at_exit(method: "weakref.WeakMethod[Callable[[bool], None]]") -> None:
    if (leave := method()) is None:
        return
    failed = is_failing() or hasattr(sys, "last_value")  # An uncaught exception sets this.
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
