"""The transducer losses for PyTorch. `rnnt_loss` and `RNNTLoss` replace torchaudio's."""

from transduct.torch._alignment import rnnt_align, rnnt_occupancy
from transduct.torch._distributed import registration as _registration  # noqa: F401
from transduct.torch._durations import multiblank_loss, tdt_loss
from transduct.torch._fuse import fuse
from transduct.torch._joint import JointRNNTLoss, joint_rnnt_loss
from transduct.torch._joint_alignment import Alignment, joint_rnnt_align, joint_rnnt_occupancy
from transduct.torch._rnnt import RNNTLoss, rnnt_loss
from transduct.torch._tiled.any_joiner import tiled_rnnt_loss

__all__ = [
    "Alignment",
    "JointRNNTLoss",
    "RNNTLoss",
    "fuse",
    "joint_rnnt_align",
    "joint_rnnt_loss",
    "joint_rnnt_occupancy",
    "multiblank_loss",
    "rnnt_align",
    "rnnt_loss",
    "rnnt_occupancy",
    "tdt_loss",
    "tiled_rnnt_loss",
]
