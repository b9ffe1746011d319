"""Checks a loss's arguments on a device that our kernels don't support.

The checks are not written again in Python. Instead, the C++ plan for the CPU is constructed from
the tensors' shapes and strides alone, so that every device raises the same errors. The *integers*
(targets, lengths and windows) are copied to the host, where the lattices are summed.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from transduct import _core
from transduct._arrays.frameworks import on_cuda
from transduct._arrays.torch_tensors import Torch, check_beside, check_dense, dtype_name
from transduct._loss.keywords import Options
from transduct._torch_internals import has_storage


def on_host(integers: Any, name: str, device: torch.device) -> Any:
    """Targets, lengths or windows on the host. A tensor must be there already, or on `device`."""
    if not isinstance(integers, Tensor):  # It may be None, a list, or another framework's.
        return from_dlpack(integers).cpu() if on_cuda(integers) else integers
    check_beside(integers, name, device)
    return integers.detach().cpu()


def layout_of(tensor: Tensor, name: str) -> _core.View:
    """A view with no data, for a plan that is never run."""
    check_dense(tensor, name)
    return _core.View(name, (), 0, dtype_name(tensor.dtype), tensor.shape, tensor.stride(), -1)


class Arguments:
    """The checked shapes and options of a loss of logits, and its integers on the host.

    `integers` are `targets`, the two lengths and `windows`, by name. `starts` is given only for
    pruned logits, and errors call it "ranges", as `transduct.k2` does. The integers' values are not
    checked until a plan runs.
    """

    def __init__(
        self, options: Options, logits: Tensor, integers: Mapping[str, Any], starts: Tensor | None
    ) -> None:
        self.options, self.logits = options, logits
        self.host = Torch(torch.empty(0, device="cpu"))  # Views and allocates host arrays.
        layout = layout_of(logits, "logits")
        self._integers = {n: on_host(x, n, logits.device) for n, x in integers.items()}
        self._integers["starts"] = on_host(starts, "ranges", logits.device)
        self.plan(layout, options)  # Raises for a bad shape, dtype or option.

    def values(self, name: str) -> NDArray[np.int64]:
        """The values of the integer argument `name`, which must not be None."""
        given = self._integers[name]
        is_known = isinstance(given, np.ndarray | Tensor | list | tuple)
        return np.asarray(given if is_known else np.from_dlpack(given)).astype(np.int64)

    def starts(self) -> NDArray[np.int64] | None:
        """For pruned logits, the label position of each frame's first row. Otherwise None."""
        return None if self._integers["starts"] is None else self.values("starts")

    def plan(
        self,
        logits: _core.View,
        options: Options,
        gradient: _core.View | None = None,
        **replaced: Any,
    ) -> _core.RnntCall:
        """The C++ plan for `logits` on the host. `replaced` overrides integers, by name."""
        integers = {**self._integers, **replaced}
        starts = self.host.optional_view(integers.pop("starts"), "ranges")
        views = self.host.integer_views(**integers)
        return _core.RnntCall(logits, views, options, self.host.execution(), starts, gradient)

    def refuse_bad_integers(self) -> None:
        """Raise the CPU's error for a bad length, label or window, by running it on zero logits.

        The real call runs on a short vocabulary (`short_logits.py`), so its own error would name
        labels and sizes that the caller never gave. So this is called after that call has failed.
        It returns if the integers are not at fault.
        """
        zeros = np.broadcast_to(np.float32(0), self.logits.shape)
        call = self.plan(self.host.view(zeros, "logits"), self.options)
        workspace = self.host.empty([call.workspace_size], "uint8")
        costs = np.empty(len(self.values("logit_lengths")), np.float32)
        call.forward(self.host.view(workspace, "workspace"), loss=self.host.view(costs, "loss"))


def check_gradient(logits: Tensor, out: Any) -> None:
    """Raise unless `out` can receive the gradient of `logits`, which have been checked."""
    name = "the gradient (out)"
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor beside logits, not {type(out).__name__}")
    if out.device != logits.device:
        raise ValueError(f"{name} is on {out.device}, but logits is on {logits.device}")
    # A plan with made-up integers checks the shape, dtype and strides of `out`. It gets no
    # addresses, so the overlap is checked here.
    batch = 1 if logits.ndim == 2 else len(logits)
    lengths = np.zeros(batch, np.int32)
    host = Torch(torch.empty(0, device="cpu"))
    integers = host.integer_views(np.zeros((batch, 0), np.int32), lengths, lengths, None)
    layouts = layout_of(logits, "logits"), layout_of(out, "out")
    _core.RnntCall(layouts[0], integers, {"blank": 0}, host.execution(), gradient=layouts[1])
    (first, end), (out_first, out_end) = _span(logits), _span(out)
    strides = zip(logits.shape, logits.stride(), out.stride(), strict=True)
    is_same = (first, end) == (out_first, out_end) and all(n == 1 or a == b for n, a, b in strides)
    if first and max(first, out_first) < min(end, out_end) and not is_same:
        raise ValueError(f"{name} overlaps logits; it must be the same tensor or lie apart from it")


def _span(tensor: Tensor) -> tuple[int, int]:
    """The tensor's range of addresses. It starts at 0 if the tensor has no storage."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first = tensor.data_ptr() if has_storage(tensor) else 0
    return first, first + ((last + 1) * tensor.element_size() if tensor.numel() else 0)
