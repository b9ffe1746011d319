"""transformers' own Parakeet classes, built small with random weights."""

import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from tiny_transducers import MELS, build_transducer, save_processor

SYMBOLS = ["<unk>", "<s>", "<pad>", " ", *string.ascii_lowercase, "<blank>"]
PAD, BLANK = SYMBOLS.index("<pad>"), SYMBOLS.index("<blank>")


def tiny_model(kind="TDT", **settings):
    """`kind` is TDT or RNNT."""
    encoder = {"layerdrop": 0.0}
    return build_transducer(f"Parakeet{kind}", len(SYMBOLS), BLANK, PAD, encoder, **settings)


def tiny_batch(kind="TDT", seed=0):
    """Three utterances, padded as each kind expects."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(PAD + 1, BLANK, (3, 4), generator=generator)
    labels[torch.arange(4) >= torch.tensor([[4], [1], [3]])] = PAD if kind == "TDT" else BLANK
    return {
        "input_features": torch.randn(3, 64, MELS, generator=generator),
        "attention_mask": (torch.arange(64) < torch.tensor([[50], [64], [30]])).long(),
        "decoder_input_ids": torch.nn.functional.pad(labels, (1, 0), value=BLANK),
        "labels": labels,
    }


def letter_tokenizer():
    letters = Tokenizer(models.BPE({x: i for i, x in enumerate(SYMBOLS)}, [], unk_token="<unk>"))
    letters.decoder = decoders.Fuse()
    letters.add_special_tokens(["<blank>"])
    return transformers.ParakeetTokenizer(
        tokenizer_object=letters, pad_token="<pad>", unk_token="<unk>"
    )


def save_tiny_model(folder, kind="TDT"):
    """With a processor whose tokens are letters, as `from_pretrained` reads them."""
    save_processor(folder, f"Parakeet{kind}", letter_tokenizer(), decoder_type=kind.lower())
    tiny_model(kind).save_pretrained(folder)
