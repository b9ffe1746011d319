"""Every option of the losses, each declared once: its type, default, check and description.

Each class is a group of options that the same functions take. It is a `TypedDict`, so that type
checkers know a function's `**options`, and `keywords.py` reads its annotations at run time. The
checks here are mostly of types. The C++ plan checks the values, and how they combine.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, SupportsFloat, TypedDict

from transduct._runtime.arguments import choice, integer, integers, real

TOPOLOGIES = ("regular", "modified", "constrained")
ACTIVATIONS = ("tanh", "relu", "leaky_relu", "gelu", "silu", "sigmoid", "identity")

Scalar = SupportsFloat  # A float, or a tensor of no dimension.
Check = Callable[[Any, str], Any]


@dataclass(frozen=True)
class Option:
    """What is known of an option beside its name and type."""

    default: Any
    check: Check  # `check(value, name)` raises, or returns the value in the extension's form.
    description: str
    # A new option gets the next number, which fixes its place among the arguments of our PyTorch
    # operators. Those with 0 are listed by name in `torch/_schema.py`.
    added: int = 0


def _flag(value: Any, _name: str) -> bool:
    return bool(value)


def _text(value: Any, _name: str) -> str:
    return str(value)


def _one_of(names: Sequence[str]) -> Check:
    return lambda value, name: choice(value, name, names)


def _activation(value: Any, name: str) -> int:
    try:
        return choice(value, name, ACTIVATIONS)
    except ValueError as error:
        raise ValueError(f"{error}. transduct.torch.tiled_rnnt_loss takes any joiner") from None


def _durations(least: int) -> Check:
    """The check of a list of at least `least` durations. None becomes [], which means none."""
    return lambda value, name: [] if value is None else integers(value, name, least)


def probability(value: Any, name: str) -> float:
    """`value` as a float from 0 to 1."""
    number = real(value, name)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} is {value}, but must be from 0 to 1")
    return number


def check_omega(omega: Any, has_durations: bool) -> float:
    """TDT's probability of using the plain loss, which must be 0 without durations."""
    number = probability(omega, "omega")
    if number > 0 and not has_durations:
        raise ValueError("omega needs durations")
    return number


def scheduled(value: Any, name: str) -> Any:
    """The check of an option that may change at each training step.

    It returns a float, but leaves a PyTorch tensor of no dimension for the loss to read.
    """
    if isinstance(value, float):
        return float(value)
    is_tensor = (
        not isinstance(value, int)
        and getattr(value, "requires_grad", None) is False
        and value.ndim == 0
    )
    return value if is_tensor and not value.is_complex() else real(value, name)


def _flag_or_tensor(value: Any, _name: str) -> Any:
    """No check: the value is our own draw for TDT's `omega`, a bool or a tensor of one."""
    return value


def _limit(value: Any, name: str) -> int:
    """A positive number of bytes, or 0 for None."""
    if value is not None and integer(value, name) < 1:
        raise ValueError(f"{name} is {value}, but must be positive or None")
    return 0 if value is None else int(value)


class ArcOptions(TypedDict, total=False):
    """Options of every loss, and of alignment."""

    validate: Annotated[
        bool,
        Option(
            True,
            _flag,
            "If false, a bad length or label makes its utterance NaN instead of raising, and "
            "nothing waits for a GPU.",
        ),
    ]
    allow_blank_label: Annotated[bool, Option(False, _flag, "Accepts labels equal to `blank`.")]
    delay_penalty: Annotated[
        Scalar, Option(0.0, scheduled, "Adds this times `(T_b - 1) / 2 - t` to every label arc.")
    ]


class LossOptions(ArcOptions, total=False):
    """Options of every loss."""

    zero_infinity: Annotated[
        bool, Option(False, _flag, "An utterance with no path costs 0 instead of infinity.")
    ]
    fastemit_lambda: Annotated[
        Scalar,
        Option(
            0.0,
            scheduled,
            "The label arcs' gradient is multiplied by 1 + this. The loss is unchanged.",
        ),
    ]


class TopologyOptions(TypedDict, total=False):
    """Options that apply only to lattices without durations."""

    topology: Annotated[
        str,
        Option(
            "regular",
            _one_of(TOPOLOGIES),
            "`regular`; `modified`, where a label also takes a frame and there is no final blank; "
            "or `constrained`: modified, and a label also pays the blank of `(t, u+1)`.",
        ),
    ]
    hat: Annotated[
        bool,
        Option(
            False,
            _flag,
            "P(blank) is the sigmoid of its logit, and the labels share the rest by softmax.",
        ),
    ]


class ClampOption(TypedDict, total=False):
    """An option of every loss.

    It stands apart because torchaudio's signature has it by position.
    """

    clamp: Annotated[
        float,
        Option(
            -1,
            real,
            "If positive, bounds each element of the gradient of an utterance's logits, before the "
            "upstream gradient and the reduction scale it. TDT's durations are not bounded.",
        ),
    ]


class SoftmaxOption(TypedDict, total=False):
    """An option of the functions that take logits without durations."""

    fused_log_softmax: Annotated[
        bool, Option(True, _flag, "If false, `logits` are log-probabilities.")
    ]


class SigmaOption(TypedDict, total=False):
    """An option of the functions that allow durations."""

    sigma: Annotated[
        Scalar, Option(0.0, scheduled, "With durations, lowers every arc's score by this.")
    ]


class DurationOptions(LossOptions, ClampOption, SigmaOption, total=False):
    """Options of the losses that allow durations."""


class TileOptions(TypedDict, total=False):
    """Options of the losses that make the logits themselves, a tile at a time."""

    tolerance: Annotated[
        float,
        Option(
            1e-6,
            real,
            "The error allowed in the gradient of an utterance's logits, as a share of its L1 "
            "norm. It lets both passes skip most of the work on cells that paths hardly visit. 0 "
            "skips nothing. The loss is right to its dtype's rounding either way.",
        ),
    ]
    scratch_limit: Annotated[
        int | None,
        Option(
            None,
            _limit,
            "The most bytes of scratch, which is all our memory but the gradients and the "
            "workspace. A low limit costs speed, and one too low for a batch is an error.",
        ),
    ]


class JoinerOptions(TileOptions, total=False):
    """Options of the fused loss's built-in joiner."""

    activation: Annotated[
        str,
        Option(
            "tanh",
            _activation,
            "`tanh`, `relu`, `leaky_relu`, `gelu` (the erf form), `silu`, `sigmoid` or `identity`.",
        ),
    ]
    negative_slope: Annotated[float, Option(0.01, real, "The slope of `leaky_relu` below zero.")]
    dropout: Annotated[float, Option(0.0, probability, "The chance that an activation is dropped.")]


class TdtOption(TypedDict, total=False):
    """`durations` as an optional keyword, for the fused and tiled losses and for alignment."""

    durations: Annotated[
        Iterable[int] | None,
        Option(None, _durations(1), "Makes it the token-and-duration (TDT) loss: see `tdt_loss`."),
    ]


class PlainLossOptions(LossOptions, TopologyOptions, ClampOption, SoftmaxOption, total=False):
    """All that `rnnt_loss` takes."""


class FusedLossOptions(DurationOptions, TopologyOptions, TdtOption, JoinerOptions, total=False):
    """All that `joint_rnnt_loss` takes."""


class TiledLossOptions(DurationOptions, TopologyOptions, TdtOption, TileOptions, total=False):
    """All that `tiled_rnnt_loss` takes."""


class LatticeOptions(PlainLossOptions, DurationOptions, TdtOption, total=False):
    """All of C++'s `RnntOptions`.

    The three declared here are set by our functions, not by users.
    """

    big_blank_durations: Annotated[
        Iterable[int] | None, Option(None, _durations(0), "Makes it the multi-blank loss.")
    ]
    ignore_durations: Annotated[
        bool, Option(False, _flag_or_tensor, "The plain loss, on logits that have TDT's columns.")
    ]
    best_path: Annotated[bool, Option(False, _flag, "The best path stands in for the sum of all.")]


class AllOptions(LatticeOptions, JoinerOptions, total=False):
    """All of C++'s `JointOptions`, but for `allow_tf32`, which the framework decides."""

    product_dtype: Annotated[
        str, Option("", _text, "The products' dtype. If empty, that of the widest input.")
    ]
