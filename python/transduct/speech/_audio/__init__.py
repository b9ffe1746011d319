"""Audio from files or from memory, as blocks of one channel at a model's rate.

`recording` is the entry. For a file, `decoding` joins its parts into pieces on one time line. A
part is a whole file, of which several may have been concatenated, and is read by `timed_part`,
`counted_part` or `raw_part`. `mixing` and `resampling` then turn the pieces into blocks. Only the
modules that read files or resample import PyAV, and they load when they are first needed.
"""

from transduct.speech._audio.folders import list_recordings
from transduct.speech._audio.pieces import Samples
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
