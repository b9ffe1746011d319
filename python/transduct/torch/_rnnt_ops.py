"""Registers the C++ loss of stored logits as PyTorch operators.

Forward returns the costs and a *workspace*: an opaque byte tensor that holds the lattices. From it,
the other operators compute the gradient, the arcs' posteriors or the best path. Each operator has a
function that runs it, and one that gives only its results' shapes, for `torch.compile` and
`torch.export`. `Operator` (`_library.py`) calls both with the options and with the schema's
arguments by name. Among those:

- `starts`, only for pruned logits, is `[B, T]`: the label position of each frame's first row.
- `sizes` are the shapes of the targets and windows (see `_workspace.py`).
- `upstream` is the gradient of the costs.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor

from transduct import _core
from transduct._arrays.torch_tensors import Torch, dtype_name
from transduct._loss.keywords import Options
from transduct._loss.rnnt import real_dtype
from transduct._torch_internals import has_saved_tensor_hooks
from transduct.torch._library import Derivative, Operator
from transduct.torch._schema import Schema, with_numbers
from transduct.torch._tensors import are_plain
from transduct.torch._workspace import integers_without_data, sizes_of, workspace_size

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Saved(TypedDict):
    """What the later operators need of a forward call, beside its logits."""

    workspace: Tensor
    starts: Tensor | None
    sizes: Sequence[int]


class _Plan:
    """Rebuilds the C++ plan of a forward call, in order to read that call's workspace."""

    def __init__(
        self,
        options: Options,
        logits: Tensor,
        workspace: Tensor,
        starts: Tensor | None,
        sizes: Sequence[int],
        gradient: Tensor | None = None,
    ) -> None:
        self._arrays = arrays = Torch(logits)
        self._workspace = arrays.view(workspace, "workspace")
        self._call = _core.RnntCall(
            arrays.view(logits, "logits"),
            integers_without_data(sizes),
            options,
            arrays.execution(),
            range_starts=arrays.optional_view(starts, "ranges"),
            gradient=None if gradient is None else arrays.output_view(gradient, "gradient"),
        )

    def backward(self, upstream: Tensor) -> None:
        """Write the gradient, scaled by `upstream`."""
        factors = self._arrays.view(upstream.contiguous(), "upstream")
        self._call.backward(self._workspace, upstream=factors)

    def read(self, name: str, shape: Sequence[int], dtype: str) -> Tensor:
        """The result that C++'s `LatticeOutputs` calls `name`."""
        out = self._arrays.empty(shape, dtype)
        self._call.read_lattices(self._workspace, **{name: self._arrays.view(out, name)})
        return out


def _real_like(logits: Tensor, shape: Sequence[int]) -> Tensor:
    return logits.new_empty(shape, dtype=torch.promote_types(logits.dtype, torch.float32))


def _workspace_bytes(
    options: Options, logits: Tensor, targets: Tensor, starts: Tensor | None
) -> int:
    formula = _core.RnntCall.workspace_formula(options, logits.dtype == torch.float64)
    # Pruned logits have the whole `[B, T, U+1]` lattice in the workspace.
    cells = logits.shape[:-1] if starts is None else (*starts.shape, targets.shape[1] + 1)
    return workspace_size(formula, targets, math.prod(cells))


def _forward(
    options: Options,
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    windows: Tensor | None,
    starts: Tensor | None,
    inplace: bool,
) -> tuple[Tensor, Tensor]:
    """The `[B]` costs, and the workspace. `inplace` matters only to backward."""
    arrays = Torch(logits)
    scores = arrays.view(logits, "logits")
    views = arrays.integer_views(targets, logit_lengths, target_lengths, windows)
    range_starts = arrays.optional_view(starts, "ranges")
    call = _core.RnntCall(scores, views, options, arrays.execution(), range_starts)
    costs = arrays.empty([views.batch], real_dtype(scores))
    size = call.workspace_size
    if options["ignore_durations"]:  # A traced graph needs one size, whatever `omega` draws.
        size = _workspace_bytes({**options, "ignore_durations": False}, logits, targets, starts)
    workspace = arrays.empty([size], "uint8")
    call.forward(arrays.view(workspace, "workspace"), loss=arrays.view(costs, "loss"))
    return costs, workspace


def _trace_forward(
    options: Options, logits: Tensor, targets: Tensor, starts: Tensor | None, **_: Any
) -> tuple[Tensor, Tensor]:
    size = _workspace_bytes(options, logits, targets, starts)
    return _real_like(logits, targets.shape[:1]), logits.new_empty([size], dtype=torch.uint8)


def _backward(
    options: Options, logits: Tensor, upstream: Tensor, **saved: "Unpack[_Saved]"
) -> Tensor:
    """The gradient, in the logits' dtype."""
    arrays = Torch(logits)
    gradient = arrays.empty(logits.shape, dtype_name(logits.dtype))
    _Plan(options, logits, gradient=gradient, **saved).backward(upstream)
    return gradient


def _posteriors(
    options: Options, logits: Tensor, frames: int, columns: int, **saved: "Unpack[_Saved]"
) -> Tensor:
    dtype = "float64" if logits.dtype == torch.float64 else "float32"
    shape = [saved["sizes"][0], frames, columns, 2]
    return _Plan(options, logits, **saved).read("posteriors", shape, dtype)


def _label_frames(options: Options, logits: Tensor, **saved: "Unpack[_Saved]") -> Tensor:
    return _Plan(options, logits, **saved).read("label_frames", saved["sizes"][:2], "int64")


def _keep(
    logits: Tensor,
    targets: Tensor,
    windows: Tensor | None,
    starts: Tensor | None,
    inplace: bool,
    **_: Any,
) -> tuple[dict[str, Tensor | None], dict[str, Any]]:
    """The `keep` of forward's `Derivative`. `_differentiate` is its `apply`."""
    # Autograd does not notice writes to what is saved through hooks, as under checkpointing.
    inplace = inplace and not has_saved_tensor_hooks()
    others = {"sizes": sizes_of(targets, windows), "inplace": inplace}
    return {"logits": logits, "starts": starts}, others


def _differentiate(
    options: Options,
    _wanted: Any,
    logits: Tensor,
    upstream: Tensor,
    inplace: bool,
    **saved: "Unpack[_Saved]",
) -> dict[str, Tensor]:
    plan = None  # Stays None unless the gradient can overwrite the logits.
    # With `create_graph=True` the recorded graph needs the logits, so they are not overwritten.
    if inplace and not torch.is_grad_enabled() and are_plain(logits, upstream):
        with contextlib.suppress(ValueError):  # Broadcast or negated logits can't hold it.
            plan = _Plan(with_numbers(options), logits, gradient=logits, **saved)
    if plan is None:
        return {"logits": rnnt_backward(options, logits=logits, upstream=upstream, **saved)}
    # Any later use of the logits in the graph raises.
    torch.autograd.graph.increment_version(logits)
    plan.backward(upstream)
    return {"logits": logits.detach()}


rnnt_forward = Operator(
    "rnnt_forward",
    Schema(
        "Tensor logits, Tensor targets, Tensor logit_lengths, Tensor target_lengths,"
        " Tensor? windows, Tensor? starts, bool inplace",
        fused=False,
    ),
    "(Tensor, Tensor)",
    _forward,
    _trace_forward,
    Derivative(["logits"], _keep, _differentiate),
    may_wait=True,
)
rnnt_backward = Operator(
    "rnnt_backward",
    Schema(
        "Tensor logits, Tensor workspace, Tensor upstream, Tensor? starts, SymInt[] sizes",
        fused=False,
    ),
    "Tensor",
    _backward,
    lambda _options, logits, **_: logits.new_empty(logits.shape),
)
rnnt_posteriors = Operator(
    "rnnt_posteriors",
    Schema(
        "Tensor logits, Tensor workspace, Tensor? starts, SymInt[] sizes, SymInt frames,"
        " SymInt columns",
        fused=False,
    ),
    "Tensor",
    _posteriors,
    lambda _options, logits, sizes, frames, columns, **_: _real_like(
        logits, [sizes[0], frames, columns, 2]
    ),
)
rnnt_label_frames = Operator(
    "rnnt_label_frames",
    Schema("Tensor logits, Tensor workspace, Tensor? starts, SymInt[] sizes", fused=False),
    "Tensor",
    _label_frames,
    lambda _options, logits, sizes, **_: logits.new_empty(sizes[:2], dtype=torch.int64),
)
