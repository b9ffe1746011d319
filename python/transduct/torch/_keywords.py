"""Checks the options of a PyTorch loss in a way that `torch.compile` can trace."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from transduct._loss.keywords import Keywords, Options
from transduct.torch._schema import TENSOR_ARGUMENTS


def traceable(value: Any) -> Any:
    """`value`, or a tensor if it is a NumPy scalar, which `torch.compile` traces as an array."""
    if torch.compiler.is_dynamo_compiling() and isinstance(value, np.ndarray):
        return torch.as_tensor(value)
    return value


class TorchKeywords(Keywords):
    """`Keywords` that also accept NumPy scalars for `TENSOR_ARGUMENTS` under `torch.compile`."""

    def check(self, given: Mapping[str, Any], blank: int, **others: Any) -> Options:
        if torch.compiler.is_dynamo_compiling():
            given = {n: traceable(x) if n in TENSOR_ARGUMENTS else x for n, x in given.items()}
        return super().check(given, blank, **others)
