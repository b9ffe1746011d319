"""The losses for a device that our kernels don't support, without autograd. These need PyTorch.

PyTorch's operators reduce each cell's V logits to a few numbers on the device (`rows.py`), a *tile*
of cells at a time. Our C++ then sums the lattices on the host. `lattices.py` does this for stored
logits, and `joint.py` for the fused loss.
"""
