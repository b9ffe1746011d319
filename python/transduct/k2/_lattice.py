"""Computes a k2 loss with our own lattice code, and returns the results in k2's form.

k2's `boundary` lets an utterance begin anywhere in the padded lattice, whereas ours begin at
(0, 0). So such inputs are shifted to the origin, and the arcs' posteriors are shifted back.
"""

import torch
from torch import Tensor

from transduct._loss.keywords import check_options
from transduct._loss.options import TOPOLOGIES
from transduct._runtime.arguments import choice
from transduct.k2._checks import Boundary, between, check_scalar
from transduct.torch._lattices import Lattices
from transduct.torch._reduction import check_reduction, reduce

Result = Tensor | tuple[Tensor, tuple[Tensor, Tensor]]


def _shifted(tensor: Tensor, axis: int, by: Tensor) -> Tensor:
    """Position i along `axis` gets what was at `i + by[b]`, or at the nearest position there is."""
    count = tensor.shape[axis]
    index = (torch.arange(count, device=by.device) + by[:, None]).clamp(0, count - 1)
    rows = torch.arange(tensor.shape[0], device=by.device)[:, None]
    return tensor.movedim(axis, 1)[rows, index].movedim(1, axis)


def _arc_gradients(
    lattices: Lattices, boundary: Boundary, frames: int, labels: int, is_regular: bool
) -> tuple[Tensor, Tensor]:
    """k2's `(px_grad, py_grad)`: the posteriors of the label arcs and of the blank arcs."""
    # k2's regular `px_grad` has T + 1 frames, of which the last is zero.
    arcs = lattices.posteriors(frames + int(is_regular), labels + 1)
    if boundary.is_shifted:
        arcs = _shifted(_shifted(arcs, 1, -boundary.first_frame), 2, -boundary.first_label)
        in_time = between(boundary.first_frame, boundary.end_frame, arcs.shape[1])
        in_text = between(boundary.first_label, boundary.end_label + 1, labels + 1)
        arcs = arcs.where((in_time[:, :, None] & in_text[:, None])[..., None], 0)
    return arcs[:, :, :labels, 1].mT, arcs[:, :frames, :, 0].mT


def lattice_loss(
    logits: Tensor,
    symbols: Tensor,
    blank: int,
    boundary: Boundary,
    rnnt_type: str,
    delay_penalty: float | Tensor,
    reduction: str | None,
    return_grad: bool,
    *,
    starts: Tensor | None = None,
    normalise: bool = True,
    hat: bool = False,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
) -> Result:
    """The loss of `[B, T, S+1, C]` logits, or of pruned ones that begin at `starts`.

    `starts` is `[B, T]`: each frame's first label position. Without `normalise`, the logits are the
    arcs' scores as they are. The results have `dtype` and are on `device`, by default the costs'.
    """
    check_reduction(reduction)
    topology = TOPOLOGIES[choice(rnnt_type, "rnnt_type", TOPOLOGIES)]
    penalty = check_scalar(delay_penalty, "delay_penalty")
    # k2 ignores a negative one.
    penalty = penalty.clamp(min=0) if isinstance(penalty, Tensor) else max(penalty, 0.0)
    options = check_options(
        blank,
        fused_log_softmax=normalise,
        allow_blank_label=not hat,  # k2 accepts a label equal to blank, and has no option for it.
        validate=False,  # The callers have checked the values, under k2's names.
        delay_penalty=penalty,
        topology=topology,
        hat=hat,
    )
    if boundary.is_shifted:
        logits = _shifted(logits, 1, boundary.first_frame)
        symbols = _shifted(symbols, 1, boundary.first_label)
        if starts is None:
            logits = _shifted(logits, 2, boundary.first_label)
        else:
            starts = _shifted(starts, 1, boundary.first_frame) - boundary.first_label[:, None]
    frames = boundary.end_frame - boundary.first_frame
    labels = boundary.end_label - boundary.first_label
    lattices = Lattices(logits, symbols, frames, labels, options, starts=starts)
    costs = lattices.costs
    if boundary.is_shifted:  # k2 centres the penalty on end_frame / 2, wherever the frames begin.
        offsets = (boundary.first_frame * labels).to(costs.dtype) * (penalty / 2)
        costs = costs + offsets.to(costs.dtype)
    dtype, device = dtype or costs.dtype, device or costs.device
    loss = reduce(costs, labels, reduction).to(dtype).to(device)
    if not return_grad:
        return loss
    shape = logits.shape[1], symbols.shape[1]
    of_labels, of_blanks = (
        x.to(dtype, memory_format=torch.contiguous_format, copy=True).to(device)
        for x in _arc_gradients(lattices, boundary, *shape, topology == "regular")
    )
    return loss, (of_labels, of_blanks)
