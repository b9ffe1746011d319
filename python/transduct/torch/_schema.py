"""Builds the schemas of our operators, and converts between named and positional arguments.

Our Python code passes a dict of options, whereas a PyTorch operator takes a flat list of typed
arguments. Programs saved by `torch.export` depend on that list. So its order never changes, and a
new argument goes at the end, with a default.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from transduct import _core
from transduct._loss.keywords import DEFAULTS, OPTIONS, Options, declared_in
from transduct._loss.options import LatticeOptions

# The options that the first release's operators take, in order. They have no defaults there.
_FIRST_LATTICE_OPTIONS = (
    "blank clamp fused_log_softmax allow_blank_label zero_infinity validate fastemit_lambda "
    "delay_penalty topology hat durations big_blank_durations sigma ignore_durations best_path"
)
_FIRST_JOINER_OPTIONS = "activation negative_slope dropout tolerance product_dtype scratch_limit"
_NUMBERS = (float, bool)  # Testing for these types is quicker than `isinstance(x, Tensor)`.
_TYPES = {int: "int", float: "float", bool: "bool", str: "str", list: "int[]"}

# These options may change at every step, and `torch.compile` would recompile for each new number.
# So each has a second argument, a 0-d tensor, which overrides the number when it is given.
TENSOR_ARGUMENTS = {
    name: f"{name}_tensor"
    for name in ("fastemit_lambda", "delay_penalty", "sigma", "ignore_durations")
}


def _workspace_version() -> int:
    """A checksum of the formulas for the sizes of the workspaces.

    The operators take it as an argument and ignore it. It thereby enters the key of
    `torch.compile`'s disk cache, so that code cached under a release with other sizes is not
    reused.
    """
    # One set of options for each kind of lattice. The flags are float64, and for the joiner CUDA.
    formulas = [
        formula
        for options in ({}, {"durations": [1]}, {"big_blank_durations": [2]}, {"best_path": True})
        for formula in (
            _core.RnntCall.workspace_formula(options, False),
            _core.JointCall.workspace_formula(options, False, False),
            _core.JointCall.workspace_formula(options, True, True),
        )
    ]
    terms = [(x.fixed, x.per_utterance, x.per_label_slot, x.per_cell) for x in formulas]
    return zlib.crc32(str(terms).encode())


_WORKSPACE_VERSION = _workspace_version()


def tensors_among(options: Options) -> dict[str, Tensor]:
    """The options that are given as tensors. Most calls have none."""
    return {
        name: options[name]
        for name in TENSOR_ARGUMENTS
        if type(options[name]) not in _NUMBERS and isinstance(options[name], Tensor)
    }


def with_numbers(options: Options) -> Options:
    """The options with each tensor replaced by the number that it holds now."""
    return {**options, **{name: x.item() for name, x in tensors_among(options).items()}}


def _as_tensor(value: Any) -> Tensor | None:
    """The tensor argument for an option in `TENSOR_ARGUMENTS`, or None to pass the number.

    A tensor is copied, so that a schedule may change it before backward. A number becomes a tensor
    once `torch.compile` has seen it change.
    """
    if isinstance(value, Tensor):
        return value.clone()
    if not torch.compiler.is_compiling():
        return None
    # Imported here, because it takes a second that only those who compile should pay.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if has_static_value(value):
        return None
    product: Tensor = torch.ones((), dtype=torch.float64, device="cpu") * value  # Stays symbolic.
    return product


def _declaration(option: str) -> str:
    return "int blank" if option == "blank" else f"{_TYPES[type(DEFAULTS[option])]} {option}"


class Schema:
    """The argument list of one operator: `arguments`, in PyTorch's syntax, and then the options.

    `fused` adds the options of the joiner. `flags` names boolean arguments that are true by
    default, and that come after the first release's arguments.
    """

    def __init__(self, arguments: str, *, fused: bool, flags: Sequence[str] = ()) -> None:
        first = f"{_FIRST_JOINER_OPTIONS if fused else ''} {_FIRST_LATTICE_OPTIONS}".split()
        taken = OPTIONS if fused else declared_in(LatticeOptions)
        later = sorted((name for name in taken if name not in first), key=lambda n: taken[n].added)
        declarations = [
            *arguments.split(", "),
            *map(_declaration, first),
            *(f"Tensor? {argument}=None" for argument in TENSOR_ARGUMENTS.values()),
            "int workspace_version=0",
            *(f"bool {flag}=True" for flag in flags),
            *(f"{_declaration(name)}={DEFAULTS[name]!r}" for name in later),
        ]
        self.text = ", ".join(declarations)
        self.names = [text.partition("=")[0].split()[-1] for text in declarations]
        self._not_options = [*self.names[: len(arguments.split(", "))], *flags]
        self._defaults = {**DEFAULTS, **dict.fromkeys(flags, True)}

    def flatten(self, arguments: Mapping[str, Any], options: Options) -> list[Any]:
        """The operator's positional arguments, from the options and the others by name."""
        named = {**options, **arguments, "workspace_version": _WORKSPACE_VERSION}
        for name, argument in TENSOR_ARGUMENTS.items():
            named[argument] = _as_tensor(options[name])
            if named[argument] is not None:
                named[name] = DEFAULTS[name]
        return [named[name] for name in self.names]

    def unflatten(self, arguments: Sequence[Any]) -> tuple[dict[str, Any], Options]:
        """Undo `flatten`. The dispatcher omits trailing arguments that have their default."""
        options = {**self._defaults, **dict(zip(self.names, arguments, strict=False))}
        for name, argument in TENSOR_ARGUMENTS.items():
            if (tensor := options.pop(argument, None)) is not None:
                options[name] = tensor
        return {name: options.pop(name) for name in self._not_options}, options
