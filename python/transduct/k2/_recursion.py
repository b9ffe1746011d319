"""The sum over a lattice's paths, for arc scores that the caller makes.

These are k2's `mutual_information_recursion` and its joint form. The two scores of each cell become
unnormalised logits over the vocabulary (blank, label), which our ordinary loss then sums.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from transduct.k2._checks import check_arcs, check_boundary
from transduct.k2._lattice import Result, lattice_loss
from transduct.k2._precision import double, to_lattice_device


def mutual_information_recursion(
    px: Tensor, py: Tensor, boundary: Tensor | None = None, return_grad: bool = False
) -> Result:
    """`[B]`: the log of the sum, over the paths between the boundary's corners, of exp(score).

    Args:
        px: `[B, S, T+1]` scores of the arcs from `(s, t)` to `(s+1, t)`, or `[B, S, T]` scores of
            those to `(s+1, t+1)`. They need not be normalised.
        py: `[B, S+1, T]` scores of the arcs from `(s, t)` to `(s, t+1)`.
    """
    is_regular = check_arcs(px, py, "px", "py")
    batch, columns, frames = py.shape
    bounds = check_boundary(boundary, batch, columns - 1, frames, py.device)

    # A regular path may take labels at end_frame itself. So each utterance gets one more frame,
    # which it leaves by a blank of score 0.
    is_added = torch.arange(frames + 1, device=py.device) == bounds.end_frame[:, None, None]
    blanks = pad(py, (0, 1)).masked_fill(is_added, 0)
    if is_regular:
        labels = pad(px, (0, 0, 0, 1))
    else:
        labels = pad(px, (0, 1, 0, 1)).masked_fill(is_added, -math.inf)
    result = lattice_loss(
        torch.stack([blanks.mT, labels.mT], 3),
        bounds.end_label.new_ones(batch, columns - 1),
        0,
        replace(bounds, end_frame=bounds.end_frame + 1),
        "regular" if is_regular else "modified",
        0.0,
        "none",
        return_grad,
        normalise=False,
    )
    if isinstance(result, Tensor):
        return -result
    costs, (px_grad, py_grad) = result
    py_grad = py_grad.masked_fill(is_added, 0)
    return -costs, (px_grad[..., :-1].contiguous(), py_grad[..., :-1].contiguous())


def _expected(scores: Tensor, posteriors: Tensor) -> Tensor:
    """`[B]`: the scores' mean over the paths. Arcs that no path takes may hold anything."""
    posteriors = to_lattice_device(posteriors)
    return (double(scores.detach()) * posteriors).where(posteriors != 0, 0).sum((1, 2))


def _only_through(terms: Sequence[Tensor], chosen: int) -> Tensor:
    """The terms' sum, whose gradient goes only to `terms[chosen]`."""
    return torch.stack([x if n == chosen else x.detach() for n, x in enumerate(terms)]).sum(0)


def joint_mutual_information_recursion(
    px: Sequence[Tensor], py: Sequence[Tensor], boundary: Tensor | None = None
) -> Tensor:
    """`mutual_information_recursion` of the sums of N terms, split among the terms as `[N, B]`.

    Row n is term n's mean score over the paths, and row 0 also holds the paths' entropy, so the
    rows add up to the total. As in k2, the gradient of row n is that of the total by term n.
    """
    if len(px) != len(py) or len(px) == 0:
        raise ValueError(
            f"px has {len(px)} terms and py has {len(py)}, but they need the same number, from 1"
        )
    for n in range(len(px)):
        check_arcs(px[n], py[n], f"px[{n}]", f"py[{n}]")
        if px[n].shape != px[0].shape or py[n].shape != py[0].shape:
            raise ValueError(f"px[{n}] and py[{n}] must have the shapes of px[0] and py[0]")

    total, (px_grad, py_grad) = mutual_information_recursion(
        _only_through(px, 0), _only_through(py, 0), boundary, return_grad=True
    )
    first, others = double(total), []
    for n in range(1, len(px)):
        mean = _expected(px[n], px_grad) + _expected(py[n], py_grad)
        first = first - mean
        # The lattice is summed again so that the row's gradient is the lattice's own, which refuses
        # a second derivative. That of a product with the posteriors would be zero.
        again = mutual_information_recursion(_only_through(px, n), _only_through(py, n), boundary)
        assert isinstance(again, Tensor)
        others.append(mean + to_lattice_device((again - again.detach()).where(again.isfinite(), 0)))
    return torch.stack([first, *others]).to(total.dtype).to(total.device)
