"""The transducer losses for JAX. They work under `jit`, `grad` and `vmap`, and need no PyTorch."""

from transduct.jax._joint import joint_rnnt_loss
from transduct.jax._rnnt import rnnt_loss, tdt_loss

__all__ = ["joint_rnnt_loss", "rnnt_loss", "tdt_loss"]
