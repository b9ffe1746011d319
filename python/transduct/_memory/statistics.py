"""What an allocator tells of its memory. A block counts with its size rounded up to 256 bytes."""

from dataclasses import dataclass

# In the order of C++'s `AllocatorAction`. The classes' fields are in the extension's order too.
ACTIONS = ("allocate", "share", "release", "free", "reserve", "unreserve", "out_of_memory")


@dataclass(frozen=True)
class AllocatorStats:
    """The totals of one allocator: `Allocator.stats` describes the fields."""

    allocated: int
    reserved: int
    peak_allocated: int
    peak_reserved: int
    pending: int
    adopted: int
    moved: int
    allocations: int
    birth_recycles: int
    borrow_recycles: int
    local_recycles: int
    homecomings: int
    waits: int
    failures: int


@dataclass(frozen=True)
class StreamStats:
    """One stream's part: `Allocator.stream_stats` describes the fields."""

    stream: int
    allocated: int
    peak_allocated: int
    cached: int
    borrowed: int
    allocations: int
    birth_recycles: int
    borrow_recycles: int
    local_recycles: int


@dataclass(frozen=True)
class AllocatorRecord:
    """One thing that an allocator did. `stream` is an id, and `time_us` counts from the epoch."""

    action: str
    stream: int
    address: int
    nbytes: int
    time_us: int
