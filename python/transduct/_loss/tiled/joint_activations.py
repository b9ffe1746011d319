"""The fused joiner's activations and their slopes, from PyTorch's operators."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from transduct._loss.keywords import Options
from transduct._loss.options import ACTIVATIONS


class Activation(NamedTuple):
    """An activation and its derivative, `slope(x, value(x))`.

    `value` may overwrite x only if `slope` does not read x.
    """

    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor, Tensor], Tensor | float]


def _normal_cdf(x: Tensor) -> Tensor:
    return (x * math.sqrt(0.5)).erf().add_(1).mul_(0.5)


def _gelu_slope(x: Tensor, _: Tensor) -> Tensor:
    return _normal_cdf(x) + x * (x * x * -0.5).exp_() / math.sqrt(2 * math.pi)


def _silu_slope(x: Tensor, y: Tensor) -> Tensor:
    return x.sigmoid() + y * (-x).sigmoid()


def activation_of(options: Options) -> Activation:
    """The activation that the checked options name."""
    leak = options["negative_slope"]

    def leaky_slope(x: Tensor, _: Tensor) -> Tensor:
        return torch.full_like(x, leak).masked_fill_(x > 0, 1)

    return {
        "tanh": Activation(Tensor.tanh_, lambda _, y: 1 - y * y),
        "relu": Activation(Tensor.relu_, lambda _, y: (y > 0).to(y.dtype)),
        "leaky_relu": Activation(lambda x: torch.nn.functional.leaky_relu(x, leak), leaky_slope),
        # It is written out, since some devices' own `gelu` is the tanh form.
        "gelu": Activation(lambda x: _normal_cdf(x).mul_(x), _gelu_slope),
        "silu": Activation(torch.nn.functional.silu, _silu_slope),
        "sigmoid": Activation(Tensor.sigmoid, lambda x, y: y * (-x).sigmoid()),
        "identity": Activation(lambda x: x, lambda _x, _y: 1.0),
    }[ACTIVATIONS[options["activation"]]]
