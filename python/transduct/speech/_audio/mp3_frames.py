"""Finds the true frames of MP3 again after a hole.

FFmpeg takes any four bytes that could be a header for one, and skips the frame that they announce.
At low bit rates such bytes are common, so it can go from one false frame to the next for seconds.
"""

from pathlib import Path
from typing import Any

from transduct.speech._audio.container import read_bytes

# A header's first two bytes are the same in all frames of a file. The third decides a frame's size.
_SHARED_BYTES, _HEADER_BYTES = 2, 3


class FrameFinder:
    """Learns the headers of the file's frames from its packets, which it must see in order."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._shared = b""  # The bytes with which the first frame begins.
        self._sizes: dict[bytes, int] = {}  # The size of a frame, for each header.

    def frame_inside(self, packet: Any) -> int | None:
        """If the packet is no true frame, the byte of the file where one begins inside it.

        A true frame has a known header, and another header follows it.
        """
        header = bytes(packet)[:_HEADER_BYTES]
        if header in self._sizes:
            return None
        if not self._shared and header.startswith(b"\xff"):
            self._shared = header[:_SHARED_BYTES]
        longest = max(self._sizes.values(), default=0)
        content = read_bytes(self._path, packet.pos, packet.size + longest + _SHARED_BYTES)
        at = 0
        while self._sizes and 0 < (at := content.find(self._shared, at + 1)) < packet.size:
            size = self._sizes.get(content[at : at + _HEADER_BYTES])
            if size and content.startswith(self._shared, at + size):
                return int(packet.pos) + at
        if header[:_SHARED_BYTES] == self._shared:
            self._sizes[header] = packet.size
        return None
