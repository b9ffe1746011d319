"""The options of a PyTorch function, which `torch.compile` may be tracing."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from transduct._loss.keywords import Keywords, Options
from transduct.torch._schema import TENSOR_ARGUMENTS


def traceable(value: Any) -> Any:
    """`torch.compile` traces a NumPy scalar as an array that it can't read. Make that a tensor."""
    if torch.compiler.is_dynamo_compiling() and isinstance(value, np.ndarray):
        return torch.as_tensor(value)
    return value


class TorchKeywords(Keywords):
    """`Keywords` whose scheduled options may be NumPy scalars in a compiled graph too."""

    def check(self, given: Mapping[str, Any], blank: int, **others: Any) -> Options:
        if torch.compiler.is_dynamo_compiling():
            given = {n: traceable(x) if n in TENSOR_ARGUMENTS else x for n, x in given.items()}
        return super().check(given, blank, **others)
