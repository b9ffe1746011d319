"""Finds the true frames of MP3 again after a hole.

FFmpeg takes any four bytes that could be a header for one, and skips the frame that they announce.
At low bit rates such bytes are common, so it can go from one false frame to the next for seconds.
"""

import re
from pathlib import Path
from typing import Any

from transduct.speech._audio.container import read_bytes

MP3_FRAME_BYTES = 2900  # More than any MP3 frame has.
ID3V1_BYTES = 128
# A header's first two bytes are the same in all frames of a file. The third decides a frame's size.
_SHARED_BYTES, _HEADER_BYTES = 2, 3
_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")  # What those two bytes can be in MP3.


class FrameFinder:
    """Learns the headers of the file's frames from its packets, which it must see in order."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._shared = b""  # The bytes with which the first frame begins.
        self._sizes: dict[bytes, int] = {}  # The size of a frame, for each header.

    def place_to_resume(self, packet: Any) -> int | None:
        """If a true frame begins inside the packet, the byte of the file from which to read on.

        A true frame has a known header, and another header follows it. After damage that frame is
        left out, since its data may lie in the lost bytes. So a hole is never less than a frame.
        """
        header = bytes(packet)[:_HEADER_BYTES]
        if header in self._sizes:
            return None
        content = read_bytes(self._path, packet.pos, packet.size + MP3_FRAME_BYTES)
        at = 0
        while self._sizes and 0 < (at := content.find(self._shared, at + 1)) < packet.size:
            size = self._sizes.get(content[at : at + _HEADER_BYTES])
            if size and content.startswith(self._shared, at + size):
                follows_tag = header == b"TAG" and at == ID3V1_BYTES
                return int(packet.pos) + at + (0 if follows_tag else size)
        if not self._shared and _SYNC.match(header):
            self._shared = header[:_SHARED_BYTES]
        if header[:_SHARED_BYTES] == self._shared and packet.size < MP3_FRAME_BYTES:
            self._sizes[header] = packet.size
        return None
