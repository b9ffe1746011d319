"""Moves k2's float64 work to the host on a device without our kernels, which may lack float64."""

from torch import Tensor

from transduct._arrays.route import has_kernels


def to_lattice_device(tensor: Tensor) -> Tensor:
    """The tensor on the device that sums the lattices: its own if we have kernels, else the CPU."""
    is_there = tensor.is_cpu or tensor.is_meta or has_kernels(tensor.device)
    return tensor if is_there else tensor.cpu()


def double(tensor: Tensor) -> Tensor:
    """The tensor in float64, on the device that sums the lattices."""
    return to_lattice_device(tensor).double()
