"""Reads a network's weights in float32, one block of the encoder at a time."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn


class StoredWeights:
    """Keeps a checkpoint's pages from piling up in memory.

    transformers' tensors are views of one mapping of the file, each page of which stays in memory
    once it has been read. Here a block's matrices get a mapping of their own, which ends when the
    block has been converted. The constructor copies all the other tensors, which are small.
    With no `files`, the weights that the network already has are converted to float32.
    """

    def __init__(self, network: nn.Module, files: Sequence[Path]) -> None:
        self._files = files
        blocks = network.get_submodule("encoder.layers")
        matrices = {x for x in blocks.parameters() if x.dim() > 1}
        tensors = network.state_dict(keep_vars=True)
        # Each matrix's name, and its present data, which shows later whether it was replaced.
        self._unread = {x: (name, x.data) for name, x in tensors.items() if x in matrices}
        others = {name: x for name, x in tensors.items() if x not in matrices}
        self._map(others)
        for tensor in others.values():
            tensor.data = tensor.data.clone()

    def read_matrices(self, block: nn.Module) -> None:
        """Maps a block's matrices from the file, as float32. One that an adapter replaced stays."""
        unchanged: dict[str, Tensor] = {}
        for matrix in block.parameters():
            if matrix in self._unread:
                name, original = self._unread.pop(matrix)
                if original.data_ptr() == matrix.data_ptr():
                    unchanged[name] = matrix
        self._map(unchanged)
        block.float()

    def _map(self, tensors: dict[str, Tensor]) -> None:
        for path in self._files:
            with safe_open(path, framework="pt") as file:
                for name in tensors.keys() & file.keys():
                    tensors[name].data = file.get_tensor(name)
        for tensor in tensors.values():
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(torch.float32)
