"""Reads the weights of a model's layers for the decoder, including adapters and hooks.

A layer with a LoRA adapter or a hook computes something other than its `weight` says. Such a layer
is called on every unit vector, or on every token, and the results become the decoder's weights.
An LSTM can't be read in that way, and the wrappers that `unwrapped` takes off are never called. So
`check_skipped_by_decoder` raises TypeError if one of those has a hook or a replaced `forward`.
Layers must be read inside `evaluating`, or else an adapter's dropout would change the results.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from transduct._models.predictors import LstmLayer
from transduct._models.recognition import check_methods, unwrapped, wrappers_of
from transduct._models.skipped import check_skipped_by_decoder
from transduct._torch_internals import has_forward_hooks, has_global_forward_hooks

# The unit vectors are scaled by this, so that in 16 bits the bias does not round the weights away.
# A power of two scales exactly, and this one leaves float16 room for weights up to 255.
_PROBE_SIZE = 256


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn off dropout, gradients and autocast, and restore each module's mode afterwards."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad(), torch.autocast(a_weight(model).device.type, enabled=False):
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def a_weight(module: nn.Module) -> Tensor:
    """A tensor with the module's device and dtype."""
    return next((x for x in module.parameters() if x.is_floating_point()), torch.empty(0))


def linear(wrapped: Any, name: str) -> tuple[Tensor, Tensor | None]:
    """The effective weight and bias of a linear layer. `name` is what an error calls the layer."""
    check_skipped_by_decoder(*wrappers_of(wrapped))
    module = unwrapped(wrapped)
    is_changed = (
        has_forward_hooks(module) or has_global_forward_hooks() or "forward" in vars(module)
    )
    if type(module) is nn.Linear and not is_changed:
        return module.weight, module.bias
    if hasattr(module, "in_features"):
        like, width = a_weight(module), module.in_features
        basis = torch.eye(width, dtype=like.dtype, device=like.device)
        bias = module(basis.new_zeros(1, width))[0].float()
        weight = (module(_PROBE_SIZE * basis).float() - bias).T / _PROBE_SIZE
        # The layer is affine if the result also predicts negative inputs, within 16 roundings.
        error = (module(-basis).float() - (bias - weight.T)).abs().max()
        if error <= 16 * torch.finfo(like.dtype).eps * (weight.abs().max() + bias.abs().max()):
            return weight, bias
    raise TypeError(f"{name} is a {type(module).__name__}, which is not a linear layer")


def embedding(wrapped: Any) -> Tensor:
    """The row of every token, as a call of the module gives it."""
    check_skipped_by_decoder(*wrappers_of(wrapped))
    module = unwrapped(wrapped)
    rows: Tensor = module(torch.arange(module.weight.shape[0], device=a_weight(module).device))
    return rows


def lstm_layers(wrapped: Any) -> list[LstmLayer]:
    """The layers of a plain `torch.nn.LSTM`."""
    lstm = unwrapped(wrapped)
    if not isinstance(lstm, nn.LSTM) or lstm.proj_size or lstm.bidirectional:
        raise TypeError("the predictor's LSTM has been replaced")
    check_methods(lstm, ("forward",), ("torch.LSTM",), "predictor's LSTM")
    check_skipped_by_decoder(lstm, *wrappers_of(wrapped))
    layers = []
    for of_input, of_hidden, *biases in lstm.all_weights:
        input_bias, hidden_bias = biases or (None, None)
        layers.append(LstmLayer((of_input, input_bias), (of_hidden, hidden_bias)))
    return layers
