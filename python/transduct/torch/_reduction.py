"""From the utterances' costs to the loss."""

from typing import Literal, get_args

import torch

Reduction = Literal["none", "sum", "mean", "mean_batch", "mean_volume", "mean_per_label"]
_NAMES = get_args(Reduction)


def check_reduction(reduction: str | None) -> None:
    """Raise ValueError for an unknown reduction."""
    if reduction is not None and reduction not in _NAMES:
        raise ValueError(f"reduction is {reduction!r}, but must be one of {', '.join(_NAMES)}")


def reduce(costs: torch.Tensor, labels: torch.Tensor, reduction: str | None) -> torch.Tensor:
    """Reduce `[B]` costs, given the number of labels of each. A zero divisor counts as 1."""
    if reduction is None or reduction == "none":
        return costs
    if reduction == "mean_volume":
        return costs.sum() / labels.sum().clamp(min=1)
    if reduction == "mean_per_label":
        costs = costs / labels.to(costs.device, non_blocking=True).clamp(min=1)
    return costs.sum() if reduction == "sum" or costs.shape[0] == 0 else costs.mean()
