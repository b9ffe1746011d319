"""The arguments of our operators, which exported programs name. They only grow, at the end."""

from collections.abc import Mapping, Sequence
from typing import Any

from transduct._loss.keywords import DEFAULTS, OPTIONS, Options, declared_in
from transduct._loss.options import LatticeOptions

# The options that the first release's operators take, in order. They have no defaults there.
_FIRST_LATTICE_OPTIONS = (
    "blank clamp fused_log_softmax allow_blank_label zero_infinity validate fastemit_lambda "
    "delay_penalty topology hat durations big_blank_durations sigma ignore_durations best_path"
)
_FIRST_JOINER_OPTIONS = "activation negative_slope dropout tolerance product_dtype scratch_limit"
_TYPES = {int: "int", float: "float", bool: "bool", str: "str", list: "int[]"}


def _declaration(option: str) -> str:
    return "int blank" if option == "blank" else f"{_TYPES[type(DEFAULTS[option])]} {option}"


class Schema:
    """An operator's own arguments, as PyTorch declares them, and then the options."""

    def __init__(self, own: str, *, fused: bool) -> None:
        first = f"{_FIRST_JOINER_OPTIONS if fused else ''} {_FIRST_LATTICE_OPTIONS}".split()
        taken = OPTIONS if fused else declared_in(LatticeOptions)
        later = sorted((name for name in taken if name not in first), key=lambda n: taken[n].added)
        self.own = [argument.split()[-1] for argument in own.split(",")]
        self.names = [*self.own, *first, *later]
        self.text = ", ".join(
            [
                own,
                *map(_declaration, first),
                *(f"{_declaration(name)}={DEFAULTS[name]!r}" for name in later),
            ]
        )

    def flatten(self, own: Mapping[str, Any], options: Options) -> list[Any]:
        """The operator's positional arguments."""
        named = {**options, **own}
        return [named[name] for name in self.names]

    def unflatten(self, arguments: Sequence[Any]) -> tuple[dict[str, Any], Options]:
        """The reverse. The dispatcher leaves out last arguments that have their default."""
        options = {**DEFAULTS, **dict(zip(self.names, arguments, strict=False))}
        return {name: options.pop(name) for name in self.own}, options
