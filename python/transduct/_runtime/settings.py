"""Process-wide threads and memory."""

from transduct import _core
from transduct._runtime.arguments import integer


def get_num_threads() -> int:
    """The threads that CPU work uses. Work on PyTorch tensors follows PyTorch's setting instead."""
    return _core.num_threads()


def set_num_threads(count: int) -> None:
    """Set the number of threads, from 1 to 1024.

    Only the fused loss's results may depend on it, and then only by rounding.
    """
    # Clamped to a C int, so that the extension itself refuses any count that is out of range.
    _core.set_num_threads(max(-(2**31), min(integer(count, "count"), 2**31 - 1)))


def trim() -> None:
    """Give back to the system the host memory that is kept for the next gradient."""
    _core.trim()
