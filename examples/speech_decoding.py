"""The model's decoder, and how well it does."""

from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

import transduct
from speech_data import Utterance
from speech_model import Transducer

UTTERANCES_A_BATCH = 32


def decoder_of(model: Transducer) -> transduct.Decoder:
    """Greedy, under the variant of the loss that the model is trained with."""
    # A sum of two embeddings is a convolution that picks one of each pair of their columns.
    pairs = torch.stack([model.before_last.weight, model.last.weight], dim=2)
    predictor = transduct.StatelessPredictor(
        pairs.flatten(1),
        convolution=torch.eye(2).expand(pairs.shape[1], 2, 2),
        projection=(model.predictor_out.weight, model.predictor_out.bias),
    )
    recipe = model.recipe
    return transduct.Decoder(
        predictor,
        model.output.weight,
        model.output.bias,
        blank=recipe.blank,
        activation="relu",
        topology="regular" if recipe.topology == "regular" else "modified",
        hat=recipe.hat,
        durations=recipe.durations,
        big_blank_durations=recipe.big_blanks,
    )


@torch.no_grad()
def decode(model: Transducer, utterances: list[Utterance]) -> list[transduct.Hypothesis]:
    decoder, device = decoder_of(model), model.output.weight.device
    decoded = []
    for start in range(0, len(utterances), UTTERANCES_A_BATCH):
        features = [x.features for x in utterances[start : start + UTTERANCES_A_BATCH]]
        padded = pad_sequence(features, batch_first=True).to(device)
        lengths = torch.tensor([len(x) for x in features], device=device)
        decoded += [best for (best,) in decoder.decode(*model.encode(padded, lengths))]
    return decoded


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
    decoded = decode(model, utterances)
    heard = ["".join(alphabet[token] for token in found.tokens) for found in decoded]
    errors = sum(edit_distance(text, u.text) for text, u in zip(heard, utterances, strict=True))
    times = [frame * model.frame_seconds for found in decoded for frame in found.frames]
    said = sum(len(utterance.text) for utterance in utterances)
    return Score(heard, errors / max(said, 1), torch.tensor(times).mean().item())
