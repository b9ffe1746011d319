"""Audio in, words out, with pretrained transducers; and adapting them to new speech."""

from transduct.speech._new_tokens import add_tokens
from transduct.speech._processor import Processor
from transduct.speech._recognizer import Recognizer
from transduct.speech._timed import Cue, Span, Word
from transduct.speech._transcript import Transcript

__all__ = [
    "Cue",
    "Processor",
    "Recognizer",
    "Span",
    "Transcript",
    "Word",
    "add_tokens",
]
