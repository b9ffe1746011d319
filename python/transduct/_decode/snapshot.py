"""The list-like fields of the partial results of a `DecoderStream`.

Each `push` returns the whole hypothesis so far. Copying its tokens each time would take quadratic
time over a long stream, so all results share one growing list of the tokens that are final.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

Item = TypeVar("Item")


@functools.total_ordering
class Snapshot(Sequence[Item]):
    """Reads like the list `shared[:count] + rest`, and never changes.

    `shared` may grow, but its first `count` items must stay. Whatever is made from a snapshot, such
    as a slice, a sum, a copy or a pickle, is a plain list.
    """

    __slots__ = ("_count", "_rest", "_shared")

    def __init__(self, shared: list[Item], count: int, rest: list[Item]) -> None:
        self._shared, self._count, self._rest = shared, count, rest

    def __len__(self) -> int:
        return self._count + len(self._rest)

    def __iter__(self) -> Iterator[Item]:
        return itertools.chain(itertools.islice(self._shared, self._count), self._rest)

    @overload
    def __getitem__(self, index: SupportsIndex) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            if step != 1:
                return [self[i] for i in range(start, stop, step)]
            rest = self._rest[max(start - self._count, 0) : max(stop - self._count, 0)]
            return self._shared[start : min(stop, self._count)] + rest
        place = operator.index(index)
        if not -len(self) <= place < len(self):
            raise IndexError("list index out of range")
        place %= len(self)
        return self._shared[place] if place < self._count else self._rest[place - self._count]

    def copy(self) -> list[Item]:
        """A plain list."""
        return self[:]

    # The other operand may be a snapshot too: a list hands that case to the reflected method.
    def __eq__(self, other: object) -> Any:
        return self[:] == other

    def __lt__(self, other: Any) -> Any:
        return self[:] < other

    def __add__(self, other: Any) -> Any:
        return self[:] + other

    def __radd__(self, other: Any) -> Any:
        return other + self[:]

    def __mul__(self, times: SupportsIndex) -> list[Item]:
        return self[:] * times

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return repr(self[:])

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)
