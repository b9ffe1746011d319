"""Audio in, words out, with pretrained transducers; and adapting them to new speech."""

from transduct.speech._audio import read_samples
from transduct.speech._checking.check import check
from transduct.speech._manifest import read_manifest
from transduct.speech._manifest_output import Report
from transduct.speech._new_tokens import add_tokens
from transduct.speech._processor import Processor
from transduct.speech._recognizer import Recognizer
from transduct.speech._segmenting.segment import segment
from transduct.speech._timed import Cue, Span, Word
from transduct.speech._transcript import Transcript
from transduct.speech._tuning.finetune import finetune
from transduct.speech._tuning.result import Tuning

__all__ = [
    "Cue",
    "Processor",
    "Recognizer",
    "Report",
    "Span",
    "Transcript",
    "Tuning",
    "Word",
    "add_tokens",
    "check",
    "finetune",
    "read_manifest",
    "read_samples",
    "segment",
]
