"""Makes the files that the tests of damage read."""

import struct

import numpy as np

from audio_files import write_media
from known_sound import SECONDS, sound


def with_hole(whole, filler=bytes, share=0.4):
    """A tenth of the bytes is overwritten, from that share of the file on."""
    first, size = int(len(whole) * share), len(whole) // 10
    return whole[:first] + filler(size) + whole[first + size :]


def noise(size):
    return np.random.default_rng(0).bytes(size)


def write_without_timestamps(path, codec, rate=48000, seconds=SECONDS, states_length=True):
    """An AVI file gets video too, and loses its index."""
    is_avi = path.suffix == ".avi"
    write_media(path, codec, rate, sound(rate, seconds), video_seconds=is_avi * seconds)
    content = bytearray(path.read_bytes())
    if is_avi:
        del content[content.rindex(b"idx1") :]
        struct.pack_into("<I", content, 4, len(content) - 8 if states_length else 0xFFFFFFFF)
    return bytes(content)
