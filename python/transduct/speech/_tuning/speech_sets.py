"""Reads all the speech of a run, and sorts it into what is trained on, held out and left out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from transduct.speech._model import SpeechModel
from transduct.speech._processor import Processor
from transduct.speech._tuning.frames import FrameCache, read_usable
from transduct.speech._tuning.holdout import hold_out, shared_audio
from transduct.speech._tuning.ranks import Ranks
from transduct.speech._tuning.utterances import Utterance
from transduct.speech._word_error import normalize

_LINES_AT_ONCE = 128
_MOST_NAMED_LINES = 10


def _measure(model: SpeechModel, lines: Sequence[Utterance]) -> list[float | str]:
    read = (read_usable(x, model) for x in lines)
    return [x if isinstance(x, str) else len(x) / model.rate for x in read]


@dataclass
class LineFilter:
    """Keeps the lines that can be used. `left_out` gathers a message for each of the others."""

    model: SpeechModel
    cache: FrameCache | None
    ranks: Ranks
    left_out: list[str]

    def _leave_out(
        self, lines: Sequence[Utterance], causes: Sequence[str | None]
    ) -> list[Utterance]:
        messages = [f"{x.where}: {why}" for x, why in zip(lines, causes, strict=True) if why]
        if lines and len(messages) == len(lines):
            raise ValueError(f"no line of {lines[0].source} can be used, such as {messages[0]}")
        for message in messages[:_MOST_NAMED_LINES]:
            self.ranks.warn(f"left out {message}")
        if more := messages[_MOST_NAMED_LINES:]:
            self.ranks.warn(f"left out {len(more):,} more lines, which finetune.json will list")
        self.left_out += messages
        return [x for x, why in zip(lines, causes, strict=True) if not why]

    def readable(self, lines: Sequence[Utterance]) -> list[Utterance]:
        """The lines whose audio can be used.

        Sets their `seconds`, and fills the cache if there is one.
        """
        work = self.cache.fill if self.cache else partial(_measure, self.model)
        title = "encoding" if self.cache else "reading"
        outcomes = self.ranks.map(title, work, lines, _LINES_AT_ONCE)
        for line, outcome in zip(lines, outcomes, strict=True):
            line.seconds = 0.0 if isinstance(outcome, str) else outcome
        return self._leave_out(lines, [x if isinstance(x, str) else None for x in outcomes])

    def alignable(self, lines: Sequence[Utterance], processor: Processor) -> list[Utterance]:
        """The lines with no more tokens than the model can emit in their frames."""
        config = self.model.config
        # A TDT model without the duration 0 moves on by at least `shortest` frames at each token.
        shortest = min(getattr(config, "durations", [0]))
        per_frame = 1 / shortest if shortest else config.max_symbols_per_step

        def cause(line: Utterance) -> str | None:
            tokens = len(processor.tokens(line.text))
            frames = -(-round(line.seconds * self.model.rate) // self.model.frame_samples)
            if tokens <= per_frame * (frames - shortest):  # A blank ends every path.
                return None
            return f"its {tokens} tokens can't be aligned with {line.seconds:.2f} s of audio"

        causes = self.ranks.map("spelling", lambda x: [*map(cause, x)], lines, _LINES_AT_ONCE)
        return self._leave_out(lines, causes)


def divide(
    lines: list[Utterance], dev: list[Utterance] | None, seed: int, ranks: Ranks
) -> tuple[list[Utterance], list[Utterance]]:
    """The lines to train on, and those that choose the model."""
    if dev is None:
        return hold_out(lines, seed)
    if not any(normalize(x.text) for x in dev):
        raise ValueError(f"{dev[0].source} has no words, so it can't give a word error")
    both = [*lines, *dev]
    for pair in shared_audio(both):
        if min(pair) < len(lines) <= max(pair):
            ranks.warn(
                f"{both[max(pair)].where} shares its audio with {both[min(pair)].where}, which is "
                "trained on, so the held-out word error will be too low"
            )
            break
    return lines, dev
