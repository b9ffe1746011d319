"""What a run is asked to do, and the defaults that depend on the amount of speech."""

import math
import numbers
from dataclasses import dataclass

PARTS = ("head", "lora", "all")
LEARNING_RATE = 1e-3
EPOCHS = 4
FEWEST_STEPS = 200  # A new token takes about this many to be learnt.
_SMALLEST_BATCH, _LARGEST_BATCH = 8, 128
_EVALUATIONS = 10
_MOST_STEPS_BETWEEN_EVALUATIONS = 1000


@dataclass(frozen=True)
class Settings:
    """The arguments of `finetune` that shape the training. None leaves the choice to the data."""

    train: str
    epochs: float | None
    steps: int | None
    batch_size: int | None
    learning_rate: float
    seed: int

    def __post_init__(self) -> None:
        if self.train not in PARTS:
            raise ValueError(f"train is {self.train!r}, but must be head, lora or all")
        if self.epochs is not None and self.steps is not None:
            raise ValueError("give epochs or steps, not both")
        for name in ("epochs", "learning_rate"):
            value = getattr(self, name)
            if value is not None or name == "learning_rate":
                if not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
                    raise ValueError(f"{name} is {value!r}, but must be a positive number")
                object.__setattr__(self, name, float(value))
        for name, least in (("steps", 1), ("batch_size", 1), ("seed", 0)):
            value = getattr(self, name)
            if value is not None or name == "seed":
                if not (isinstance(value, numbers.Integral) and least <= int(value) < 2**32):
                    raise ValueError(
                        f"{name} is {value!r}, but must be a whole number "
                        f"from {least} to {2**32 - 1}"
                    )
                object.__setattr__(self, name, int(value))


@dataclass(frozen=True)
class Schedule:
    """`batch_size` counts the manifest's lines in one step, on all ranks together."""

    batch_size: int
    steps: int
    steps_between_evaluations: int


def choose_schedule(settings: Settings, lines: int, ranks: int) -> Schedule:
    """The schedule for a number of `lines`.

    By default the batch grows with the square root of that number: 8 lines for an hour of speech,
    and 128 for a thousand hours.
    """
    grown = 2 ** round(math.log2(math.sqrt(lines) / 4))
    usual = min(max(grown, _SMALLEST_BATCH), _LARGEST_BATCH, lines)
    batch_size = settings.batch_size or max(usual, ranks)
    steps = math.ceil((settings.epochs or EPOCHS) * math.ceil(lines / batch_size))
    if settings.epochs is None:
        steps = settings.steps or max(steps, FEWEST_STEPS)
    between = min(math.ceil(steps / _EVALUATIONS), _MOST_STEPS_BETWEEN_EVALUATIONS)
    return Schedule(batch_size, steps, between)
