"""Checks and converts numbers, lists of integers and choices. Errors give the argument's name."""

import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any


def _plain(value: Any) -> Any:
    """Return the Python number in a 0-d array or tensor, and any other value unchanged.

    A tensor that requires a gradient stays a tensor, so that the caller refuses it and does not
    silently drop the gradient.
    """
    if isinstance(value, (int, float)) or getattr(value, "requires_grad", False):
        return value
    return value.item() if getattr(value, "ndim", None) == 0 else value


def integer(value: Any, name: str, largest: int = 2**63 - 1) -> int:
    """`value` as an int from `-largest` to `largest`. A bool is refused."""
    value = _plain(value)
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number = operator.index(value)
    if abs(number) > largest:
        raise ValueError(f"{name} is {number}, which is out of range")
    return number


def real(value: Any, name: str) -> float:
    """`value` as a float."""
    value = _plain(value)
    if not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def integers(values: Any, name: str, least: int = 0) -> list[int]:
    """Convert a list, range, array or the like to a list of at least `least` integers.

    A set is refused, because it has no order.
    """
    entries = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(entries, (str, set, frozenset, dict)) or not isinstance(entries, Iterable):
        raise TypeError(f"{name} must be a sequence of integers, not {type(values).__name__}")
    checked = [integer(value, f"each of {name}") for value in entries]
    if len(checked) < least:
        raise ValueError(f"{name} has {len(checked)} entries, but needs at least {least}")
    return checked


def choice(value: Any, name: str, names: Sequence[str]) -> int:
    """The index of `value` among `names`, in any letter case."""
    if not isinstance(value, str) or value.lower() not in names:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(names)}")
    return names.index(value.lower())
