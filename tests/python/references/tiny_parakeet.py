"""transformers' own Parakeet classes, built small with random weights."""

import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

SYMBOLS = ["<unk>", "<s>", "<pad>", " ", *string.ascii_lowercase, "<blank>"]
PAD, BLANK = SYMBOLS.index("<pad>"), SYMBOLS.index("<blank>")
MELS = 16


def tiny_model(kind="TDT", **settings):
    """`kind` is TDT or RNNT."""
    torch.manual_seed(0)
    encoder = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_mel_bins": MELS,
        "subsampling_conv_channels": 4,
        "layerdrop": 0.0,
        "initializer_range": 0.3,
    }
    config = getattr(transformers, f"Parakeet{kind}Config")(
        encoder_config=encoder,
        vocab_size=len(SYMBOLS),
        blank_token_id=BLANK,
        pad_token_id=PAD,
        decoder_hidden_size=12,
        **settings,
    )
    model = getattr(transformers, f"ParakeetFor{kind}")(config)
    model.generation_config.decoder_start_token_id = BLANK
    durations = range(len(SYMBOLS), model.joint.head.out_features)
    model.generation_config.suppress_tokens = list(durations) or None
    return model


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


def save_tiny_model(folder, kind="TDT"):
    """With a processor whose tokens are letters, as `from_pretrained` reads them."""
    letters = Tokenizer(models.BPE({x: i for i, x in enumerate(SYMBOLS)}, [], unk_token="<unk>"))
    letters.decoder = decoders.Fuse()
    letters.add_special_tokens(["<blank>"])
    tokenizer = transformers.ParakeetTokenizer(
        tokenizer_object=letters, pad_token="<pad>", unk_token="<unk>"
    )
    extractor = transformers.ParakeetFeatureExtractor(feature_size=MELS)
    processor = transformers.ParakeetProcessor(extractor, tokenizer, decoder_type=kind.lower())
    processor.save_pretrained(folder)
    tiny_model(kind).save_pretrained(folder)
