"""The stretches of a file that could not be read, and the messages for them."""

import math
from typing import NamedTuple

_NEAR_SECONDS = 0.5  # Holes that are closer than this get one message.


class _Fault(NamedTuple):
    start: float
    end: float
    message: str  # A template, which may have the fields {start} and {end}.


class Damage:
    """Collects the faults of one pass over a file, in order. Times are seconds of the file."""

    def __init__(self) -> None:
        self._faults: list[_Fault] = []

    def hole(self, start: float, end: float, is_estimate: bool = False) -> None:
        """Notes a hole: audio that can't be read, and is replaced by silence."""
        message = "the audio from {start:.2f} to {end:.2f} s is damaged and can't be read"
        message += ", and the times after it are estimates" if is_estimate else ""
        last = self._faults[-1] if self._faults else None
        if last and last.message == message and start - last.end < _NEAR_SECONDS:
            start = self._faults.pop().start
        self._faults.append(_Fault(start, end, message))

    def cut(self, reached: float, stated: float | None) -> None:
        """Notes that the audio ends early. `stated` is where the header says that it ends."""
        if stated is None or stated <= reached:
            message = "it is cut short or damaged: whatever followed {start:.2f} s is missing"
        else:
            message = (
                "it is cut short or damaged: the audio from {start:.2f} to {end:.2f} s is missing"
            )
        self._faults.append(_Fault(reached, max(stated or 0, reached), message))

    def unread_part(self, reached: float) -> None:
        """Notes a file that was appended to another, and can't be opened there."""
        message = "another file is joined to it after {start:.2f} s, and can't be read"
        self._faults.append(_Fault(reached, math.inf, message))

    def messages(self, start: float = 0, end: float = math.inf) -> list[str]:
        """The messages for the faults between these times."""
        inside = [x for x in self._faults if x.end >= start and x.start < end]
        return [x.message.format(start=x.start, end=x.end) for x in inside]
