"""Which loss and which variants of it a model is trained with, and their command-line flags."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

VARIANTS = {"fastemit", "delay_penalty", "topology", "hat", "durations", "big_blanks", "sigma"}
LOSS_TAKES = {
    "fused": VARIANTS - {"big_blanks"},
    "transduct": VARIANTS,
    "pruned": {"delay_penalty", "topology", "hat"},
    "torchaudio": set(),
}
SKIPPING_TAKES = {"fastemit", "delay_penalty", "sigma"}  # What goes with durations or big blanks.


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Recipe:
    """Each field is a flag. A ValueError names the flags that are wrong or can't combine."""

    loss: str = "fused"
    fastemit: float = 0.0
    delay_penalty: float = 0.0
    topology: str = "regular"
    hat: bool = False
    durations: Sequence[int] = ()
    big_blanks: Sequence[int] = ()
    sigma: float = 0.0

    def __post_init__(self) -> None:
        chosen = {f.name for f in fields(self)[1:] if getattr(self, f.name) != f.default}
        clash = chosen - LOSS_TAKES[self.loss]
        if clash:
            raise ValueError(f"{flag(min(clash))} can't combine with --loss {self.loss}")
        skipping = chosen & {"durations", "big_blanks"}
        if skipping:
            clash = chosen - SKIPPING_TAKES - {min(skipping)}
            if clash:
                raise ValueError(f"{flag(min(clash))} can't combine with {flag(min(skipping))}")
        elif self.sigma:
            raise ValueError("--sigma needs --durations or --big-blanks")
        for name in ("fastemit", "delay_penalty", "sigma"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{flag(name)} must be finite and not negative")
        for name, least in (("durations", 0), ("big_blanks", 2)):
            values = getattr(self, name)
            if len(values) > 32 or len({v for v in values if v >= least}) < len(values):
                raise ValueError(f"{flag(name)} takes up to 32 different numbers, from {least} up")
        if self.durations and not any(self.durations):
            raise ValueError("--durations needs one above 0")

    @property
    def blank(self) -> int:
        """The blank's column. The big blanks lie below it, and the labels above."""
        return len(self.big_blanks)

    @property
    def one_label_a_frame(self) -> bool:
        """Whether every label consumes a frame."""
        return self.topology != "regular" or min(self.durations, default=0) > 0


def add_recipe_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the loss", argument_default=argparse.SUPPRESS).add_argument
    add("--loss", choices=LOSS_TAKES, help="default: fused, or transduct with --big-blanks")
    add("--fastemit", type=float, metavar="LAMBDA")
    add("--delay-penalty", type=float, metavar="LAMBDA", help="after a third of the training")
    add("--topology", choices=("regular", "modified", "constrained"))
    add("--hat", action="store_true", help="a sigmoid for the blank")
    add("--durations", type=int, nargs="+", metavar="FRAMES", help="TDT, as in 0 1 2 3 4")
    add("--big-blanks", type=int, nargs="+", metavar="FRAMES", help="multi-blank, as in 2 4")
    add("--sigma", type=float, help="the cost of an arc, with --durations or --big-blanks")


def read_recipe(arguments: argparse.Namespace) -> Recipe:
    given = {f.name: getattr(arguments, f.name) for f in fields(Recipe) if f.name in arguments}
    if "big_blanks" in given:
        given.setdefault("loss", "transduct")
    return Recipe(**given)
