"""Finds the recordings in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

_SUFFIXES = """
    3g2 3ga 3gp aac ac3 aif aifc aiff amr ape asf au avi awb caf dss dts eac3 flac flv g722 gsm m2ts
    m4a m4b m4r m4v mka mkv mov mp2 mp3 mp4 mpeg mpg mpga mts mxf nist oga ogg ogv opus rf64 sln snd
    sph spx ts tta vob voc w64 wav wave weba webm wma wmv wv
"""
_RECORDING_SUFFIXES = frozenset(f".{suffix}" for suffix in _SUFFIXES.split())


def _raise(error: OSError) -> None:
    raise error


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder, onerror=_raise):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in files:
            if not name.startswith(".") and Path(name).suffix.lower() in _RECORDING_SUFFIXES:
                yield Path(parent, name)


def list_recordings(folder: str | os.PathLike[str]) -> list[Path]:
    """The audio and video files in a folder and its subfolders, by their suffixes, sorted.

    Hidden files and folders are left out, and links to folders are not followed.
    """
    found = sorted(_walk(Path(folder)))
    if not found:
        raise ValueError(f"the folder {folder} has no recording, such as a .wav or .mp3 file")
    return found
