"""Audio in, words out, with pretrained transducers; and adapting them to new speech."""

from transduct.speech._timed import Cue, Span, Word
from transduct.speech._transcript import Transcript

__all__ = [
    "Cue",
    "Span",
    "Transcript",
    "Word",
]
