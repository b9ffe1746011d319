"""Reads audio from files or from memory, as blocks of one channel at a model's rate.

`recording` is the entry point. A file may be several files that were concatenated, and each of
those is called a part. `timed_part`, `counted_part` or `raw_part` decodes a part into the codec's
frames, and notes its damage. `decoding` gathers the frames into buffers on one time line, and
`mixing` and `resampling` turn the buffers into blocks.

Only the modules that read files or resample import PyAV, and they load when they are first needed.
"""

from transduct.speech._audio.buffers import Samples
from transduct.speech._audio.folders import list_recordings
from transduct.speech._audio.recording import (
    Recording,
    check_length,
    check_recording,
    open_recording,
    read_samples,
)

__all__ = [
    "Recording",
    "Samples",
    "check_length",
    "check_recording",
    "list_recordings",
    "open_recording",
    "read_samples",
]
