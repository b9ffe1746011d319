"""`Processor`'s labels beside the tokens that Parakeet itself emits, and beside transformers'.

The model hears Asterisk's prompts in five languages, and its own text is spelt again.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import prompts
import torch
import transformers

from transduct.speech import Processor
from transduct.speech._audio import read_samples
from transduct.speech._model import SpeechModel
from transduct.torch import joint_rnnt_loss

MODEL = "nvidia/parakeet-tdt-0.6b-v3"


def chosen(language: str, count: int, seed: int) -> list[prompts.Prompt]:
    """Half have a number in their name or their text, as far as there are such."""
    short = [x for x in prompts.shuffled(language, seed) if 1 <= x.seconds <= 7]
    numbered = [x for x in short if any(map(str.isdigit, x.text + x.name))][: count // 2]
    return [*numbered, *(x for x in short if x not in numbered)][:count]


@torch.no_grad()
def cost(model: SpeechModel, frames: Any, tokens: list[int]) -> float:
    """In nats, over all alignments."""
    parts, labels = model.transducer, torch.tensor([tokens], dtype=torch.long)
    predicted = model.network.decoder(torch.tensor([[parts.blank, *tokens]]))
    lengths = torch.tensor([len(frames)]), torch.tensor([len(tokens)])
    options = {"blank": parts.blank, "activation": parts.activation, "durations": parts.durations}
    inputs = torch.as_tensor(frames)[None], predicted, parts.weight, parts.bias, labels
    return float(joint_rnnt_loss(*inputs, *lengths, **options))


def rows(count: int, seed: int) -> Iterator[str]:
    model, ours = SpeechModel(MODEL), Processor(MODEL)
    theirs, decoder = transformers.AutoTokenizer.from_pretrained(MODEL), model.decoder()
    yield "| Language | Prompts | With digits | Same: ours, theirs | Nats: own, ours, theirs |"
    for language in prompts.LANGUAGES:
        sounds = [read_samples(x.path, model.rate) for x in chosen(language, count, seed)]
        heard = [(x, decoder.decode(x[None])[0][0].tokens) for x in model.encode(sounds)]
        heard = [(x, list(own)) for x, own in heard if theirs.unk_token_id not in own]
        texts = [ours.decode(own) for _, own in heard]
        spellings = [own for _, own in heard], [*map(ours.tokens, texts)], theirs(texts).input_ids
        same = [sum(map(list.__eq__, spellings[0], x)) for x in spellings[1:]]
        costs = [
            round(sum(cost(model, x, y) for (x, _), y in zip(heard, spelling, strict=True)), 1)
            for spelling in spellings
        ]
        digits = sum(any(map(str.isdigit, text)) for text in texts)
        yield f"| {language} | {len(texts)} | {digits} | {same} | {costs} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--prompts", type=int, default=24, help="for each language")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for row in rows(arguments.prompts, arguments.seed):
        print(row, flush=True)
