"""What decoding returns."""

from dataclasses import dataclass


@dataclass
class Hypothesis:
    """A token sequence, with the times of its likeliest path.

    Attributes:
        tokens: Without blanks.
        frames: The frame at which each token is emitted.
        durations: The frames that each token takes: 0 under RNN-T, 1 if modified, any under TDT.
        confidences: Each token's probability at its frame.
        score: The log-probability of the paths found for these tokens, with no hotword boost.
        final: How many of the tokens no later frame can change. All, except in a partial result.
    """

    tokens: list[int]
    frames: list[int]
    durations: list[int]
    confidences: list[float]
    score: float
    final: int
