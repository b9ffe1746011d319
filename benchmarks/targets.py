"""Figures printed beside their targets."""

from collections.abc import Iterable
from itertools import chain

Figure = tuple[str, float, str, float]  # What, its value, "<=" or ">=", and the target.


def print_figures(groups: Iterable[Iterable[Figure]]) -> int:
    """Print each as it is measured. Returns an exit status: 1 if any target is missed."""
    status = 0
    for what, value, relation, target in chain.from_iterable(groups):
        met = value <= target if relation == "<=" else value >= target
        status |= not met
        print(
            f"{what:48}{value:10.3g}  {relation} {target:<8g}{'' if met else 'MISSED'}", flush=True
        )
    return status
