"""What a run of `finetune` did, and its plot."""

import io
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Tuning:
    """The course of a run of `finetune`, which finetune.json beside the model holds as "result".

    Attributes:
        word_errors: The held-out word error as a share, by step, at step 0 and each evaluation.
        losses: The training loss per token, by step, averaged since the step listed before.
        best_step: The step whose model was saved. It is 0 if none beat the starting model.
        added_tokens: The characters that the starting model lacked, and the saved one has.
        left_out: The file, the line and the cause, for each line that was not used.
        held_out_lines: The line numbers, from 1, of the lines that chose the model. They refer to
            `finetune`'s `dev` manifest if it was given, or else to the training manifest.
        held_out_words: The number of words in those lines.
    """

    word_errors: dict[int, float] = field(default_factory=dict)
    losses: dict[int, float] = field(default_factory=dict)
    best_step: int = 0
    added_tokens: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    held_out_lines: list[int] = field(default_factory=list)
    held_out_words: int = 0

    @property
    def before(self) -> float:
        """The held-out word error of the starting model."""
        return self.word_errors[0]

    @property
    def after(self) -> float:
        """The held-out word error of the saved model."""
        return self.word_errors[self.best_step]


def from_json(fields: dict[str, Any]) -> Tuning:
    """Reads the "result" of a run's record (`folder.py`), where JSON made the steps strings."""
    curves: dict[str, Any] = {
        name: {int(step): value for step, value in fields[name].items()}
        for name in ("word_errors", "losses")
    }
    return Tuning(**fields | curves)


def draw(tuning: Tuning) -> bytes:
    """A PNG image of the held-out word error above the training loss."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(8, 6), dpi=120, layout="constrained")
    errors, losses = figure.subplots(2, sharex=True)
    errors.axhline(tuning.before, color="0.5", linestyle="--", label="starting model")
    errors.plot([*tuning.word_errors], [*tuning.word_errors.values()], "o-", clip_on=False)
    saved = f"saved: step {tuning.best_step}" if tuning.best_step else "saved: the starting model"
    errors.plot(tuning.best_step, tuning.after, "*", markersize=16, clip_on=False, label=saved)
    errors.set_title(
        f"Word error on {tuning.held_out_words:,} held-out words: "
        f"{tuning.before:.1%} before, {tuning.after:.1%} after"
    )
    errors.set(
        ylabel="held-out word error", ylim=(0, 1.1 * max(0.01, *tuning.word_errors.values()))
    )
    errors.yaxis.set_major_formatter(PercentFormatter(1))
    errors.legend()
    losses.plot([*tuning.losses], [*tuning.losses.values()], ".-", markersize=3, linewidth=1)
    losses.set(xlabel="step", ylabel="training loss (nats for each token)", ylim=(0, None))
    losses.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in (errors, losses):
        axes.grid(alpha=0.3)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
