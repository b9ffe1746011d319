"""What it costs, in the model's own loss, to put the text's words in place of those it heard.

A whole text's loss mostly measures its punctuation and its length. So each difference is weighed
alone: the model's reading is edited in that one place, in the model's own style, and the exact loss
of the edit is compared with that of the reading, on the frames round the place.
"""

import bisect
import itertools
import math
import re
from collections.abc import Sequence

import torch

from transduct.speech._checking.model_output import ModelOutput
from transduct.speech._model import SpeechModel
from transduct.speech._word_error import Difference
from transduct.torch import joint_rnnt_loss

# The loss includes this many words on each side of a difference, to show how well the edit fits.
_CONTEXT_WORDS = 2
_HISTORY_WORDS = 12  # The predictor reads this many words before the context.
_MOST_CELLS = 2**16  # The most cells in one lattice.
_FIRST_LETTER = re.compile(r"\w")
_LEADING_MARKS = re.compile(r"^\W+")
_TRAILING_MARKS = re.compile(r"\W+$")


def _capitalised(text: str) -> str:
    return _FIRST_LETTER.sub(lambda letter: letter[0].upper(), text, count=1)


def _edits(before: str, after: str, wordings: Sequence[str]) -> set[str]:
    """The ways in which the model might write the words between `before` and `after`.

    Each includes those two texts. With no `wordings`, the edit removes the heard words.
    """
    open_before, open_after = _TRAILING_MARKS.sub("", before), _LEADING_MARKS.sub("", after)
    if not wordings:  # The marks on one side of the removed words stay.
        return {open_before + after, before + open_after, before + _capitalised(open_after)}
    begins_sentence = not before.strip() or before.rstrip()[-1] in ".?!"
    found = set()
    for words in wordings:
        space = " " if after[:1].isalnum() else ""
        styles = {words, _capitalised(words)} if begins_sentence else {words}
        found |= {f"{before} {x}{space}{after}" for x in styles}
        if space and begins_sentence:  # The next word was the first of its sentence.
            found.add(f"{before} {_capitalised(words)} {after[0].lower()}{after[1:]}")
        if not after and before != open_before:  # The reading's last mark moves to the new end.
            found.add(f"{open_before} {words}{before[len(open_before) :]}")
    return found


class LocalLoss:
    """Weighs the differences between texts and the hypothesis of one `ModelOutput`."""

    def __init__(self, model: SpeechModel, output: ModelOutput) -> None:
        self._model, self._output, self._words = model, output, output.words
        self.hypothesis = output.hypothesis
        # The character at which each word starts, and one entry more.
        self._starts = [0, *itertools.accumulate(len(word.text) + 1 for word in self._words)]

    def words_in(self, difference: Difference) -> range:
        """The positions of the words that were heard in a difference. The range may be empty."""
        if not difference.heard:
            place = bisect.bisect_left(self._starts, difference.position)
            place = min(place, len(self._words))
            return range(place, place)
        first = bisect.bisect_right(self._starts, difference.heard[0].start) - 1
        return range(first, bisect.bisect_left(self._starts, difference.heard[-1].end))

    def cost(self, difference: Difference, wordings: Sequence[str]) -> float | None:
        """The loss that the likeliest of the text's `wordings` adds to the reading's, in nats.

        `wordings` is empty if the text has no words there. Returns None if the lattice is too
        large, or the loss can't be computed.
        """
        inside = self.words_in(difference)
        first = max(inside.start - _CONTEXT_WORDS, 0)
        stop = min(inside.stop + _CONTEXT_WORDS, len(self._words))
        end = difference.heard[-1].end if difference.heard else difference.position
        before = self.hypothesis[self._starts[first] : difference.position]
        after = self.hypothesis[end : max(self._starts[stop] - 1, 0)]
        reading = before + self.hypothesis[difference.position : end] + after
        history = self.hypothesis[
            self._starts[max(first - _HISTORY_WORDS, 0)] : self._starts[first]
        ]
        frames = self._frames_of(first, stop)
        texts = history, reading, *sorted(_edits(before, after, wordings))
        try:
            history_tokens, *labels = map(self._tokens, texts)
        except ValueError:  # The tokenizer does not give this text back.
            return None
        if not 0 < len(frames) * (max(map(len, labels)) + 1) <= _MOST_CELLS:
            return None
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            losses = self._losses(frames, history_tokens, labels)  # The reading's is first.
        cost = min(losses[1:]) - losses[0]
        return cost if math.isfinite(cost) else None

    def _frames_of(self, first: int, stop: int) -> torch.Tensor:
        """The frames from the start of word `first` to that of word `stop`, or to the ends."""
        output = self._output
        start = self._words[first].start if first > 0 else -math.inf
        end = self._words[stop].start + 1 if stop < len(self._words) else math.inf
        return torch.from_numpy(output.frames[slice(*output.times.searchsorted([start, end]))])

    def _tokens(self, text: str) -> list[int]:
        speller = self._model.speller
        return speller.tokens(" ".join(map(speller.nearest, text.split())))

    def _losses(
        self, frames: torch.Tensor, history: list[int], labels: list[list[int]]
    ) -> list[float]:
        """The exact loss of each sequence of labels, for a predictor that has read `history`."""
        parts = self._model.transducer
        longest = max(1, *map(len, labels))
        padded = [[*x, *[0] * (longest - len(x))] for x in labels]
        inputs = torch.tensor([[parts.blank, *history, *x] for x in padded], device="cpu")
        losses = joint_rnnt_loss(
            frames.expand(len(labels), -1, -1),
            self._model.network.decoder(inputs)[:, len(history) :],
            parts.weight,
            parts.bias,
            inputs[:, len(history) + 1 :],
            inputs.new_full((len(labels),), len(frames)),
            inputs.new_tensor([len(x) for x in labels]),
            blank=parts.blank,
            activation=parts.activation,
            negative_slope=parts.negative_slope,
            durations=parts.durations or None,
            training=False,
            reduction="none",
        )
        return [float(x) for x in losses]
