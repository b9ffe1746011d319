"""Checks the sizes and checksums that a container stores round its audio: its framing.

FFmpeg reads what it can of a file that is cut short or has holes, and says so only in its log,
which belongs to the whole process. So this module finds the damage of the common containers by
itself.
"""

import functools
import os
import re
import struct
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

_SLACK_BYTES = 128  # Some writers count a WAV file's header into the size of its data.
# A program that writes a WAV file to a pipe gives a size near the largest that 31 or 32 bits hold.
_OPEN_SIZES = (range(0x7FFF0000, 0x80010000), range(0xFFFF0000, 2**32))
# What may follow a WAV file's data, after a byte of padding: a tag, another file or a chunk.
_CHUNK_OR_TAG = re.compile(rb"\0?(ID3|TAG|APETAGEX|RIFF|(?P<chunk>[\w ]{4})(?P<size>....))", re.S)
_G721 = b"\x40\0"  # A WAV file's number for that codec.
# A page's header: "OggS", flags, stream, page number, checksum, and the number of segments.
_OGG_PAGE = struct.Struct("<4sxB8xIIIB")
_FIRST_PAGE, _LAST_PAGE = 2, 4  # Bits of those flags.
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_SEARCH_BYTES = 2**16
# The elements that hold audio: a segment, a cluster, a group of blocks and a block.
_MATROSKA_HOLDERS = (b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75", b"\xa0", b"\xa3")
_BOX = struct.Struct(">I4sQ")  # An MP4 box's size, its name, and its true size if the first is 1.
# In an MPEG program stream: the start of a pack, and that of a packet with its length.
_PROGRAM_PACK = b"\0\0\1\xba"
_PROGRAM_PACKET = re.compile(rb"\x00\x00\x01[\xbb-\xff](..)", re.S)
# A packet of an MPEG transport stream begins with "G", which in the second size follows 4 bytes.
_TRANSPORT_PACKET_BYTES = (188, 192, 204)
_AVI_CHUNK = re.compile(rb"\d\d(?:wb|db|dc)|idx1")  # A stream's audio or video, or the index.
_PIPED = re.compile(rb"FORM\x7f\0|caff.*data\xff{8}", re.S)  # AIFF or CAF, written to a pipe.
_ASF_SLACK = 1.04  # If less is missing, it may be the index, and the header's length decides.
# The identifiers of ASF's header and of its file properties, then the file's size and flags.
_ASF_HEADER = re.compile(rb"0&\xb2u.*?\xa1\xdc\xab\x8c.{36}(?P<size>.{8}).{40}(?P<flags>.)", re.S)


@dataclass(frozen=True)
class Framing:
    """The findings for one part of a file. Positions are bytes from the start of that part."""

    is_cut: bool | None = None  # None if the framing does not tell.
    present_share: float | None = None  # If the part is cut, the share of its audio that is there.
    holes: dict[int, int] = field(default_factory=dict)  # Unreadable runs: position to length.
    next_part: int | None = None  # Where an appended file begins, if the framing shows one.
    # The options with which FFmpeg reads all of the part.
    options: dict[str, str] = field(default_factory=dict)
    is_reversed: bool = False  # Whether samples have the other byte or bit order than FFmpeg takes.
    states_length: bool = False  # Whether a WAV or AVI file is whole, and its header counts frames.
    lacks_index: bool = False  # Whether it is an AVI file whose frames FFmpeg must count.
    may_seek: bool = True  # False if the index is garbled, and would make FFmpeg skip audio.


def _search(file: BinaryIO, pattern: re.Pattern[bytes], position: int, size: int) -> int:
    """Where a pattern of four bytes next occurs from `position` on, or else `size`."""
    for first in range(position, size, _SEARCH_BYTES):
        file.seek(first)
        if found := pattern.search(file.read(_SEARCH_BYTES + 3)):
            return first + found.start()
    return size


def _wave(file: BinaryIO, start: int, size: int) -> Framing:
    """Compares the size that a WAV header states for the audio with the bytes that follow it."""
    head = file.read(36)
    order = ">" if head.startswith(b"RIFX") else "<"
    file.seek(start + 12)
    has_count = False  # Whether a "fact" chunk gives the number of samples.
    while len(header := file.read(8)) == 8:
        name, length = struct.unpack(f"{order}4sI", header)
        if name == b"data":
            break
        has_count |= name == b"fact"
        file.seek(length + length % 2, os.SEEK_CUR)
    else:
        return Framing()
    present = size - file.tell()
    # An open size is one that the writer never filled in.
    is_open = length == 0 or any(length in sizes for sizes in _OPEN_SIZES)
    if head[12:16] == b"ds64":  # RF64 has its sizes here.
        length = int.from_bytes(head[28:36], "little")
        is_open = length == 0
    if length > present + _SLACK_BYTES and not is_open:
        # If the size of the whole file is stated rightly, only that of the data is wrong.
        is_cut = struct.unpack_from(f"{order}I", head, 4)[0] + 8 != size - start
        return Framing(is_cut, present / length)
    if present <= length + _SLACK_BYTES:
        return Framing(is_cut=False, states_length=has_count and not is_open)
    # What follows the data is another chunk, or else audio that the header was not updated for.
    file.seek(length, os.SEEK_CUR)
    following = _CHUNK_OR_TAG.match(file.read(9))
    if following and following["chunk"]:
        fits = struct.unpack(f"{order}I", following["size"])[0] <= present - length
        following = following if fits and following["chunk"].strip() else None
    if following:
        return Framing(is_cut=False, states_length=has_count)
    return Framing(is_cut=False, options={"ignore_length": "1"})


def _avi(file: BinaryIO, start: int, size: int) -> Framing:
    """Steps into each list and over each chunk. A hole is where that leads to no chunk."""
    stated = int.from_bytes(file.read(8)[4:], "little")
    is_open = stated in _OPEN_SIZES[1]
    is_cut = stated > size - start and not is_open
    position, end, holes, next_part = start + 12, start + 8 + stated, dict[int, int](), None
    # `end` is where the current RIFF list ends. `is_garbled` is about the index, and
    # `has_first_frame` means that a frame came before any hole.
    has_index = is_garbled = has_first_frame = False
    while position + 12 <= size:
        file.seek(position)
        name, length, kind = struct.unpack("<4sI4s", file.read(12))
        if position == end and kind != b"AVIX":  # A file above 1 GiB goes on in such lists.
            next_part = position - start if kind == b"AVI " else None
            break
        if name in (b"RIFF", b"LIST") and kind != b"INFO":
            position, end = position + 12, position + 8 + length if name == b"RIFF" else end
        elif name.translate(None, b" _").isalnum() and (is_cut or position + length <= size):
            has_first_frame = has_first_frame or bool(_AVI_CHUNK.match(name) and not holes)
            has_index |= name in (b"idx1", b"indx") and not is_cut
            position += 8 + length + length % 2
            if name == b"idx1":  # No audio follows it, and bytes that were lost lay in the holes.
                position, is_cut = (position, False) if holes else (max(position, end), is_cut)
                # Each entry has 16 bytes, and begins with a stream's number or with "rec ".
                initials = (kind + file.read(min(length, size)))[:length:16]
                is_garbled = bool(initials.strip(b"0123456789r"))
        else:
            is_frame = bool(_AVI_CHUNK.match(name))  # Some writers pad too little or too much.
            chunk = _search(file, _AVI_CHUNK, position + (1 if is_frame else -1), size)
            if chunk - position >= 8 and (chunk < size or not is_open):  # Else it may be a tag.
                holes[position - start] = chunk - position
            is_cut |= chunk == size and is_frame
            position = chunk
    has_index &= has_first_frame and not is_garbled  # FFmpeg needs that frame to use the index.
    # With this flag FFmpeg follows the index, which keeps the times after a hole.
    options = {"fflags": "+sortdts"} if holes and has_index else {}
    found = Framing(is_cut, None, holes, next_part, options, may_seek=not is_garbled)
    return replace(found, states_length=not (is_cut or is_open), lacks_index=not has_index)


def _has_checksum(page: bytes, checksum: int) -> bool:
    """Ogg's CRC is zlib's with the bits in the other order, and nothing inverted."""
    blanked = page[:22] + bytes(4) + page[26:]
    mirrored = zlib.crc32(blanked.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int(f"{mirrored:032b}"[::-1], 2) == checksum


def _ogg(file: BinaryIO, start: int, size: int) -> Framing:
    """Checks each page's checksum and number, up to the first page of an appended file."""
    holes: dict[int, int] = {}
    numbers: dict[int, int] = {}  # The number that each stream's next page should have.
    position, good_end, flags = start, start, _FIRST_PAGE
    while position < size:
        file.seek(position)
        page = file.read(_OGG_PAGE.size).ljust(_OGG_PAGE.size)
        magic, own_flags, serial, number, checksum, segments = _OGG_PAGE.unpack(page)
        if magic == b"OggS":
            lengths = file.read(segments)
            page += lengths + file.read(sum(lengths))
        if magic != b"OggS" or not _has_checksum(page, checksum):
            position = _search(file, re.compile(b"OggS"), position + 1, size)
            continue
        # `flags` are the previous page's. A file begins with the first pages of all its streams.
        if own_flags & _FIRST_PAGE and not flags & _FIRST_PAGE:
            break
        if numbers.get(serial, number) != number:
            holes[good_end - start] = position - good_end
        numbers[serial], flags = number + 1, own_flags
        position = good_end = position + len(page)
    # Some recorders never mark the last page, so only an unfinished page shows a cut.
    is_cut = not flags & _LAST_PAGE and good_end < min(position, size)
    return Framing(is_cut, None, holes, position - start if position < size else None)


def _matroska(file: BinaryIO, start: int, size: int) -> Framing:
    """Steps over each element, or into it if it was written with no size, as in a live stream."""
    position = start
    while position < size:
        file.seek(position)
        header = file.read(12).ljust(18, b"\x80")
        # The leading zeros of a name or a size give its width. A size of all ones is unknown.
        name_bytes = 9 - header[0].bit_length()
        size_bytes = 9 - header[name_bytes].bit_length()
        if name_bytes > 4 or size_bytes > 8:
            return Framing()
        unknown = 2 ** (7 * size_bytes) - 1
        length = int.from_bytes(header[name_bytes:][:size_bytes], "big") & unknown
        position += name_bytes + size_bytes + (0 if length == unknown else length)
        if position > size:
            return Framing(is_cut=header.startswith(_MATROSKA_HOLDERS) or None)
    return Framing(is_cut=False)


def _boxes(file: BinaryIO, start: int, size: int) -> Framing:
    """Steps over the boxes of an MP4 file. One that is written in fragments states no length."""
    position = start
    while position < size:
        file.seek(position)
        length, name, long_length = _BOX.unpack(file.read(_BOX.size).ljust(_BOX.size, b"\0"))
        # A size of 0 means the rest of the file, and a second "ftyp" begins another file.
        if length == 0 or (name == b"ftyp" and position > start):
            break
        position += max(long_length if length == 1 else length, 8)
        if position > size:
            return Framing(is_cut=name in (b"moof", b"mdat") or None)
    return Framing()


def _ends_inside_packet(tail: bytes) -> bool:
    """Follows the lengths of the packets in the last pack of an MPEG program stream."""
    position = tail.rfind(_PROGRAM_PACK)
    while position >= 0 and (packet := _PROGRAM_PACKET.search(tail, position)):
        position = packet.end() + int.from_bytes(packet[1], "big")
    return position > len(tail)


@functools.lru_cache(maxsize=1024)
def _inspect(path: Path, start: int, size: int, modified: int) -> Framing:
    """Picks the check by the part's first bytes. `modified` serves only as a key of the cache."""
    with path.open("rb") as file:
        file.seek(start)
        head = file.read(8192)
        file.seek(start)
        if head[8:12] == b"WAVE":
            is_g721 = head[12:16] == b"fmt " and head[20:22] == _G721
            return replace(_wave(file, start, size), is_reversed=head[:4] == b"RIFX" or is_g721)
        if head[8:12] == b"AVI ":
            return _avi(file, start, size)
        if head[4:8] == b"ftyp":
            return _boxes(file, start, size)
        if head.startswith(b"OggS"):
            return _ogg(file, start, size)
        if head.startswith(b"\x1a\x45\xdf\xa3"):
            return _matroska(file, start, size)
        file.seek(max(size - 8192, 0))
        tail = file.read()
    if head.startswith(_PROGRAM_PACK):
        return Framing(is_cut=_ends_inside_packet(tail) or None)
    if head.startswith(b"riff"):  # Wave64. A huge size is one that was never filled in.
        return Framing(size - start < int.from_bytes(head[16:24], "little") < 2**62 or None)
    if asf := _ASF_HEADER.match(head):  # The lowest flag marks a file that was written to a pipe.
        stated = 0 if asf["flags"][0] & 1 else int.from_bytes(asf["size"], "little")
        return Framing(stated > size - start and (stated > _ASF_SLACK * (size - start) or None))
    if _PIPED.match(head):
        return Framing(is_cut=False)
    for packet in _TRANSPORT_PACKET_BYTES:
        if 4 * b"G" in (head[: 4 * packet : packet], head[4 : 4 * packet : packet]):
            ends_with_packet = ord("G") in (tail[-packet], tail[-188])
            return Framing(is_cut=None if ends_with_packet else True)
    return Framing()


def inspect_framing(path: Path, start: int) -> Framing:
    """The findings for the part that begins at the byte `start`. The result is cached."""
    status = path.stat()
    return _inspect(path.absolute(), start, status.st_size, status.st_mtime_ns)
