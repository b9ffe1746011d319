"""Losses computed by PyTorch's operators, a tile (a batch of lattice cells) at a time.

`plain.py` and `joint.py` add autograd to `_loss/tiled`, for devices that our kernels don't support.
The `any_joiner` files implement `tiled_rnnt_loss`: begin with `any_joiner_forward.py`.
"""
