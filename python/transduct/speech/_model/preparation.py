"""Readies a network's encoder for inference: converts its weights, and swaps in faster modules.

The encoder stays transformers' own. Each module here computes the same as the one that it replaces.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from transduct._torch_internals import onednn_takes_bfloat16
from transduct.speech._model.checkpoint import Checkpoint
from transduct.speech._model.linear import Int8Linear, PackedLinear
from transduct.speech._model.precision import Precision, has_onednn_kernels

_MOST_KEPT_POSITIONS = 2048


class _Pointwise(nn.Module):
    """A convolution of width 1 as a matrix product, which leaves the channels last in memory."""

    def __init__(self, linear: nn.Module) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.linear(inputs.transpose(1, 2))
        return outputs.transpose(1, 2)


class _Depthwise(nn.Module):
    """Runs a `Conv1d` as a `Conv2d`, since PyTorch has channels-last kernels only for that."""

    def __init__(self, conv: nn.Conv1d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, inputs: Tensor) -> Tensor:
        conv = self.conv
        image = inputs[:, :, None].contiguous(memory_format=torch.channels_last)
        padding = (0, int(conv.padding[0]))
        weight = conv.weight[:, :, None]
        return torch.conv2d(image, weight, conv.bias, padding=padding, groups=conv.groups)[:, :, 0]


class _KeptPositions(nn.Module):
    """Caches the projection of the relative positions. A shorter input takes the middle rows."""

    def __init__(self, linear: nn.Module) -> None:
        super().__init__()
        self.linear = linear
        self._kept = torch.empty(0)

    def forward(self, positions: Tensor) -> Tensor:
        count, rows = positions.shape[1], self._kept
        if len(rows) < count:
            # The rows are stored transposed, which is how attention multiplies by them.
            rows = self.linear(positions[0]).T.contiguous().T
            if count <= _MOST_KEPT_POSITIONS:
                self._kept = rows
        first = (len(rows) - count) // 2
        return rows[first : first + count].expand(len(positions), -1, -1)


def _fold_batch_norms(part: nn.Module) -> None:
    for module in list(part.modules()):
        conv, norm = getattr(module, "depthwise_conv", None), getattr(module, "norm", None)
        if type(conv) is nn.Conv1d and type(norm) is nn.BatchNorm1d:
            module.depthwise_conv = nn.utils.fuse_conv_bn_eval(conv.float(), norm.float())
            module.norm = nn.Identity()


def _swap(part: nn.Module, replacement: Callable[[str, nn.Module], nn.Module]) -> None:
    for name, module in list(part.named_modules()):
        if name and (new := replacement(name, module)) is not module:
            part.set_submodule(name, new)


@torch.no_grad()
def _prepare(
    part: nn.Module, device: torch.device, precision: Precision, staging: Tensor, is_block: bool
) -> None:
    """Convert a part of the encoder in place. Only the products of its blocks become int8."""
    dtype = precision.activations

    def for_onednn(name: str, module: nn.Module) -> nn.Module:
        is_int8 = precision.name == "int8" and is_block and not name.endswith("relative_k_proj")
        linear = Int8Linear if is_int8 else PackedLinear
        if type(module) is nn.Linear:
            return linear(module.weight, module.bias, staging)
        if type(module) is nn.Conv1d and module.weight.shape[1:] == (module.in_channels, 1):
            return _Pointwise(linear(module.weight[:, :, 0], module.bias, staging))
        if type(module) is nn.Conv1d and module.stride == module.dilation == (1,):
            return _Depthwise(module)
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=torch.channels_last)
        return nn.ReLU(inplace=True) if type(module) is nn.ReLU else module

    _fold_batch_norms(part)
    is_packable = dtype == torch.float32 or (dtype == torch.bfloat16 and onednn_takes_bfloat16())
    if has_onednn_kernels(device) and is_packable:
        _swap(part, for_onednn)
    _swap(part, lambda name, x: _KeptPositions(x) if name.endswith("relative_k_proj") else x)
    # The one buffer that is left holds the positions' frequencies, which must stay float32.
    for parameter in part.parameters():
        parameter.data = parameter.data.to(dtype, copy=precision.name != "float32")
    part.to(device)


def inference_network(checkpoint: Checkpoint, device: torch.device, precision: Precision) -> Any:
    """Loads the network. Its predictor and joint stay in float32 on the CPU, for the decoder."""
    staging = torch.empty(0, dtype=precision.activations)
    prepare_block = partial(
        _prepare, device=device, precision=precision, staging=staging, is_block=True
    )
    if precision.name == "float32":  # Then the weights stay in the one mapping of their file.
        network = checkpoint.network()
        for block in network.encoder.layers:
            prepare_block(block)
    else:
        network = checkpoint.network(prepare_block)
    left_alone = (network.decoder, network.joint, network.encoder, network.encoder.layers)
    for part in (*network.children(), *network.encoder.children()):
        if part not in left_alone:
            _prepare(part, device, precision, staging, is_block=False)
    return network.requires_grad_(False)
