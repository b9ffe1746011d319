"""Loads a pretrained transducer, and runs its encoder fast. Importing this imports PyTorch."""

from transduct.speech._model.checkpoint import Checkpoint, load_network
from transduct.speech._model.model import SpeechModel

__all__ = ["Checkpoint", "SpeechModel", "load_network"]
