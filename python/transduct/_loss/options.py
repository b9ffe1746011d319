"""The losses' scalar arguments, checked and in the order that the extension takes them."""

from collections.abc import Iterable
from typing import NamedTuple

from transduct._runtime.arguments import choice, integer, integers, real

TOPOLOGIES = ("regular", "modified", "constrained")
ACTIVATIONS = ("tanh", "relu", "leaky_relu", "gelu", "silu", "sigmoid", "identity")


class Options(NamedTuple):
    """Of any member of the family."""

    blank: int
    clamp: float
    fused_log_softmax: bool
    allow_blank_label: bool
    zero_infinity: bool
    validate: bool
    fastemit_lambda: float
    delay_penalty: float
    topology: int
    hat: bool
    durations: list[int]
    big_blank_durations: list[int]
    sigma: float
    ignore_durations: bool  # The plain loss, on logits that have TDT's columns.
    best_path: bool  # The best path stands in for the sum of all.


class Joiner(NamedTuple):
    """Of the fused joiner."""

    activation: int
    negative_slope: float
    dropout: float
    tolerance: float
    product_dtype: str  # Empty for the widest input's.
    scratch_limit: int  # 0 for none.


def check_options(
    blank: int,
    *,
    clamp: float = -1,
    fused_log_softmax: bool = True,
    allow_blank_label: bool = False,
    zero_infinity: bool = False,
    validate: bool = True,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    topology: str = "regular",
    hat: bool = False,
    durations: Iterable[int] | None = None,
    big_blank_durations: Iterable[int] | None = None,
    sigma: float = 0.0,
    ignore_durations: bool = False,
    best_path: bool = False,
) -> Options:
    """Checks the types. Values, and how they combine, are checked by the plan."""
    if durations is None and big_blank_durations is None and sigma != 0:
        raise ValueError("sigma needs durations")
    return Options(
        integer(blank, "blank"),
        real(clamp, "clamp"),
        bool(fused_log_softmax),
        bool(allow_blank_label),
        bool(zero_infinity),
        bool(validate),
        real(fastemit_lambda, "fastemit_lambda"),
        real(delay_penalty, "delay_penalty"),
        choice(topology, "topology", TOPOLOGIES),
        bool(hat),
        [] if durations is None else integers(durations, "durations", least=1),
        [] if big_blank_durations is None else integers(big_blank_durations, "big_blank_durations"),
        real(sigma, "sigma"),
        ignore_durations,
        best_path,
    )


def check_joiner(
    activation: str,
    negative_slope: float,
    dropout: float,
    tolerance: float,
    scratch_limit: int | None,
    *,
    training: bool = True,
    product_dtype: str = "",
) -> Joiner:
    """Like `check_options`."""
    if not 0 <= real(dropout, "dropout") <= 1:
        raise ValueError(f"dropout is {dropout}, but must be from 0 to 1")
    if scratch_limit is not None and integer(scratch_limit, "scratch_limit") < 1:
        raise ValueError(f"scratch_limit is {scratch_limit}, but must be positive or None")
    return Joiner(
        choice(activation, "activation", ACTIVATIONS),
        real(negative_slope, "negative_slope"),
        float(dropout) if training else 0.0,
        real(tolerance, "tolerance"),
        product_dtype,
        0 if scratch_limit is None else int(scratch_limit),
    )
