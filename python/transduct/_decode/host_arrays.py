"""Any framework's arrays, as the host memory that the decoder reads."""

from typing import Any

import numpy as np

from transduct import _core
from transduct._arrays.choice import framework_of
from transduct._arrays.frameworks import Framework, is_instance, on_cuda


def on_host(array: Any) -> Any:
    """`array` itself, or its copy if it is on a GPU."""
    if is_instance(array, "torch", "Tensor"):
        return array if array.is_meta else array.detach().cpu()
    if is_instance(array, "cupy", "ndarray"):
        return array.get()
    return np.asarray(array) if on_cuda(array) else array


def host_view(array: Any, name: str) -> _core.View:
    """A view of `array`, or of its copy if it is on a GPU."""
    array = on_host(array)
    return _host_framework(array).view(array, name)


def host_execution(array: Any) -> _core.Execution:
    """The threads that work on `array`: PyTorch's for its tensors, and otherwise ours."""
    return _host_framework(array).execution()


def _host_framework(array: Any) -> Framework:
    if is_instance(array, "torch", "Tensor"):
        return framework_of(array.new_empty(0, device="cpu"))
    return Framework()
