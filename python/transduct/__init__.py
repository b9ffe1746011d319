"""The transducer (RNN-T) losses on plain arrays, the decoder, the allocator, and send and receive.

This module needs only NumPy. To train with autograd, use `transduct.torch` or `transduct.jax`.
"""

# Importing `_moved` registers the former module names that stored pickles use.
from transduct import _core, _moved, hooks  # noqa: F401
from transduct._comm.communicator import Communicator
from transduct._decode.decoder import Decoder
from transduct._decode.hypothesis import Hypothesis
from transduct._decode.stream import DecoderStream
from transduct._loss.joint import joint_rnnt_loss
from transduct._loss.rnnt import rnnt_loss
from transduct._memory.allocator import Allocator, Block, default_allocator
from transduct._models.predictors import LstmLayer, LstmPredictor, StatelessPredictor
from transduct._runtime.settings import get_num_threads, set_num_threads, trim
from transduct._runtime.stream import Event, Stream

__version__: str = _core.version()

__all__ = [
    "Allocator",
    "Block",
    "Communicator",
    "Decoder",
    "DecoderStream",
    "Event",
    "Hypothesis",
    "LstmLayer",
    "LstmPredictor",
    "StatelessPredictor",
    "Stream",
    "default_allocator",
    "get_num_threads",
    "hooks",
    "joint_rnnt_loss",
    "rnnt_loss",
    "set_num_threads",
    "trim",
]
