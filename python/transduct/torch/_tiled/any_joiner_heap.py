"""Keeps glibc's heap from growing with the number of tiles in `tiled_rnnt_loss` on the CPU.

Each call of the joiner leaves small autograd nodes in the heap between its large tensors. When the
tensors are freed, each gap is slightly too small for the next aligned tensor, and glibc keeps its
pages. The gaps would add up to the size of all the logits. `malloc_trim` returns such pages to the
system, but it walks the whole heap, so it is called only after the process has grown.
"""

import ctypes
import mmap
from pathlib import Path

_ALLOWED_GROWTH = 16 << 20  # Bytes.


class HeapTrimmer:
    """Watches the resident memory of the process during the tiles of one loss."""

    def __init__(self) -> None:
        self._limit: int | None = None  # In resident bytes. None until measured after a tile.

    def between_tiles(self) -> None:
        """Return the heap's free pages to the system, if the process has grown."""
        # The second field is the number of resident pages.
        resident = int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
        if self._limit is None:  # A tile has run, so the pages that every tile needs are counted.
            self._limit = resident + _ALLOWED_GROWTH
        elif resident > self._limit:
            ctypes.CDLL(None).malloc_trim(0)
            self._limit = None
