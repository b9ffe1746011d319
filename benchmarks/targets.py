"""Figures printed beside their bars."""

from collections.abc import Iterable
from itertools import chain

Figure = tuple[str, float, str, float]  # What, its value, "<=" or ">=", and the bar.


def print_figures(groups: Iterable[Iterable[Figure]]) -> int:
    """Print each as it is measured. Returns an exit status: 1 if any bar is missed."""
    status = 0
    for what, value, relation, bar in chain.from_iterable(groups):
        met = value <= bar if relation == "<=" else value >= bar
        status |= not met
        print(f"{what:48}{value:10.3g}  {relation} {bar:<8g}{'' if met else 'MISSED'}", flush=True)
    return status
