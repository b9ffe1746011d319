"""Opens a file with FFmpeg in such a way that its content can't lead to another file or address."""

import contextlib
import ctypes
import functools
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import av

# FFmpeg's readers of files that hold their own audio. Playlists, scripts and descriptions of
# network streams are not among them, so FFmpeg refuses those before it parses them. Nor are
# bare samples such as .ul files, whose rate FFmpeg would guess.
_FORMATS = """
    aa aac ac3 ac4 act aiff amr ape asf au avi avr caf dhav dsf dss dts dtshd dv eac3 epaf flac flv
    g722 g723_1 g729 gsm iff ilbc ircam live_flv loas matroska mlp mov mp3 mpc mpc8 mpeg mpegts mxf
    nistsphere nut ogg oma pvf qcp rm shn sln sox tak truehd tta voc w64 wav wtv wv wve xwma
"""
# A reference inside one of those formats, as QuickTime has them, needs a protocol to be opened.
_NOTHING_ELSE = {"format_whitelist": ",".join(_FORMATS.split()), "protocol_whitelist": "none"}
# PyAV 18 refuses a tag that is not UTF-8 unless it gets this option.
_LENIENT_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
)
# FFmpeg takes a WAV file of NMS ADPCM for AMR, which has the same number but other block sizes.
# The pattern finds that number, 0x38, with a block of 42, 62 or 82 bytes, in either byte order.
_NMS_ADPCM = re.compile(rb"RIF..{4}WAVEfmt .{4}(\x38\0.{10}[*>R]\0|\0\x38.{10}\0[*>R])", re.S)
READ_ERRORS = (av.FFmpegError, OSError)
# Damage can make FFmpeg seek to a place that no file has. It goes on if it gets -1, as from C's
# function. Python's would raise an error, which PyAV prints or raises although FFmpeg went on.
_LSEEK = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int, ctypes.c_int64, ctypes.c_int)(
    ("lseek", ctypes.CDLL(None))
)


def read_bytes(path: Path, start: int, count: int) -> bytes:
    """Up to `count` bytes of the file, from the byte `start` on."""
    with path.open("rb") as file:
        file.seek(start)
        return file.read(count)


def _cause(path: Path, start: int) -> str:
    # The first box of an MP4 or QuickTime file has this name.
    if read_bytes(path, start + 4, 4) == b"ftyp":
        return "its index is missing or damaged, as when a recording or a copy was cut short"
    return "it is not in a known format of audio or video, or its header is damaged"


@contextlib.contextmanager
def open_container(
    path: Path, start: int, options: Mapping[str, str], may_seek: bool = True
) -> Iterator[Any]:
    """Opens the part of the file that begins at the byte `start`.

    The positions of its packets count from that byte. Only a part that begins at 0 can seek, and
    only if `may_seek`. FFmpeg reads no index where it can't seek.
    """
    if path.stat().st_size == 0:
        raise ValueError(f"{path} can't be read as audio: it is empty")
    if _NMS_ADPCM.match(read_bytes(path, start, 34)):
        raise ValueError(f"{path} can't be read as audio: FFmpeg has no decoder for NMS ADPCM")
    # The callbacks must be built in, since PyAV would lose a Ctrl-C that met Python code there.
    with io.FileIO(str(path)) as file:
        file.seek(start)
        seek = functools.partial(_LSEEK, file.fileno())
        seeking = {"seek": seek, "tell": file.tell} if may_seek and not start else {}
        # FFmpeg gets the suffix, since nothing else shows some formats.
        source: Any = SimpleNamespace(name=f"audio{path.suffix}", read=file.read, **seeking)
        try:
            container = av.open(
                source, "r", container_options={**options, **_NOTHING_ELSE}, **_LENIENT_TAGS
            )
        except READ_ERRORS as error:
            raise ValueError(f"{path} can't be read as audio: {_cause(path, start)}") from error
        with container:
            yield container


def stated_seconds(path: Path) -> float:
    """The length that the header gives, or 0. No audio is decoded, and the header may be wrong."""
    with open_container(path, 0, {"probesize": "32", "analyzeduration": "1"}) as container:
        return float(container.duration or 0) / av.time_base


def choose_stream(path: Path, container: Any) -> Any:
    """The audio track that a player would take: the default one, or else the first."""
    if not container.streams.audio:
        raise ValueError(f"{path} has no audio track")
    known = [stream for stream in container.streams.audio if stream.codec_context is not None]
    if not known:
        raise ValueError(f"{path} can't be read as audio: FFmpeg has no decoder for its codec")
    return next((x for x in known if x.disposition & av.stream.Disposition.default), known[0])


def format_of(container: Any) -> str:
    """The first of the format's names, such as "mov" for MP4 and M4A too."""
    return str(container.format.name).partition(",")[0]
