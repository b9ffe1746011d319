"""Greedy decoding under each variant of the loss, and how well it does."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from speech_data import Utterance
from speech_model import Transducer
from speech_recipe import Recipe

MOST_LABELS_A_FRAME = 10


def best_arc(logits: Tensor, recipe: Recipe) -> tuple[int | None, int]:
    """The likeliest arc from a cell: its label (None for a blank) and the frames it consumes."""
    scores = logits[: len(logits) - len(recipe.durations)]
    if recipe.hat:  # The labels share what the blank's sigmoid leaves.
        blank, labels = scores[:1], scores[1:]
        scores = torch.cat([logsigmoid(blank), logsigmoid(-blank) + labels.log_softmax(0)])
    symbol = int(scores.argmax())
    label = symbol if symbol > recipe.blank else None
    if recipe.durations:
        choices = zip(logits[len(scores) :].tolist(), recipe.durations, strict=True)
        return label, max(choice for choice in choices if choice[1] or label is not None)[1]
    if label is None:
        return None, (1, *recipe.big_blanks)[recipe.blank - symbol]
    return label, int(recipe.one_label_a_frame)


@torch.no_grad()
def decode(model: Transducer, features: Tensor) -> list[tuple[int, int]]:
    """The labels of one utterance, each with the frame at which it is emitted."""
    encoded = model.encode(features[None], features.new_tensor([len(features)]))[0][0]
    predicted = model.predict(features.new_zeros(1, 0, dtype=torch.long))[0, -1]
    emitted: list[tuple[int, int]] = []
    frame, counts = 0, Counter[int]()
    while frame < len(encoded):
        label, consumed = best_arc(model.join(encoded[frame], predicted), model.recipe)
        if label is not None:
            emitted.append((label, frame))
            counts[frame] += 1
            history = [[symbol for symbol, _ in emitted[-2:]]]
            predicted = model.predict(features.new_tensor(history, dtype=torch.long))[0, -1]
        if consumed == 0 and counts[frame] == MOST_LABELS_A_FRAME:
            consumed = 1  # An untrained model could emit labels here for ever.
        frame += consumed
    return emitted


def edit_distance(a: str, b: str) -> int:
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        diagonal, row[0] = row[0], i
        for j, y in enumerate(b, 1):
            diagonal, row[j] = row[j], min(row[j] + 1, row[j - 1] + 1, diagonal + (x != y))
    return row[-1]


class Score(NamedTuple):
    heard: list[str]
    character_error: float
    emission_seconds: float  # From an utterance's start, on average. NaN if nothing is emitted.


def evaluate(model: Transducer, utterances: list[Utterance], alphabet: str) -> Score:
    device = model.output.weight.device
    decoded = [decode(model, utterance.features.to(device)) for utterance in utterances]
    heard = ["".join(alphabet[label] for label, _ in emitted) for emitted in decoded]
    errors = sum(edit_distance(text, u.text) for text, u in zip(heard, utterances, strict=True))
    times = [frame * model.frame_seconds for emitted in decoded for _, frame in emitted]
    said = sum(len(utterance.text) for utterance in utterances)
    return Score(heard, errors / max(said, 1), torch.tensor(times).mean().item())
