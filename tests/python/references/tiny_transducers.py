"""Small random models of transformers' four transducers, with a tokenizer like Parakeet's own."""

import string

import numpy as np
import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

MELS = 16
KINDS = ["ParakeetTDT", "ParakeetRNNT", "NemotronAsrStreaming", "Nemotron3_5Asr"]
RUSSIAN = "".join(map(chr, range(0x410, 0x450)))  # Without the two dotted letters.
MERGES = [
    ("▁", "a"),
    ("▁", "R"),
    ("o", "o"),
    ("▁R", "oo"),
    ("t", "h"),
    ("▁", "th"),
    ("▁", "\u0435"),
]
PIECES = [
    *["<unk>", "<|en|>", "<pad>", *string.digits, "▁"],
    *[*string.ascii_letters, *RUSSIAN, *"é.,?'-%", *map("".join, MERGES), "<blank>"],
]
PAD, BLANK = PIECES.index("<pad>"), PIECES.index("<blank>")


def tokenizer():
    """Its digits are added tokens, and its blank is only that."""
    vocabulary = {piece: index for index, piece in enumerate(PIECES[:-1])}
    pieces = Tokenizer(models.BPE(vocabulary, MERGES, unk_token="<unk>"))
    pieces.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Strip(left=False)])
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    pieces.add_tokens([AddedToken(x, normalized=False) for x in ("<|en|>", *string.digits)])
    pieces.add_special_tokens(["<blank>"])
    return transformers.ParakeetTokenizer(
        tokenizer_object=pieces, pad_token="<pad>", unk_token="<unk>"
    )


def model_class(kind):
    name = kind.replace("Parakeet", "ParakeetFor") if "Parakeet" in kind else f"{kind}ForRNNT"
    return getattr(transformers, name)


def build_transducer(kind, vocabulary, blank, pad, encoder_settings, **settings):
    """With transformers' own initial weights, from a fixed seed."""
    torch.manual_seed(0)
    encoder = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    encoder |= {"num_attention_heads": 2, "num_mel_bins": MELS, "subsampling_conv_channels": 4}
    config = getattr(transformers, f"{kind}Config")(
        encoder_config=encoder | {"initializer_range": 0.3} | encoder_settings,
        vocab_size=vocabulary,
        blank_token_id=blank,
        pad_token_id=pad,
        decoder_hidden_size=12,
        **({"prompt_intermediate_size": 8} if kind == "Nemotron3_5Asr" else {}),
        **settings,
    )
    model = model_class(kind)(config)
    model.generation_config.decoder_start_token_id = blank
    durations = range(vocabulary, model.joint.head.out_features)
    model.generation_config.suppress_tokens = list(durations) or None
    return model


def random_transducer(kind, vocabulary, blank, pad, **encoder_settings):
    """Its head has large weights, so that it emits tokens."""
    model = build_transducer(kind, vocabulary, blank, pad, encoder_settings, max_symbols_per_step=3)
    for name, parameter in model.named_parameters():
        if not name.startswith("encoder."):
            torch.nn.init.normal_(parameter, std=0.5)
    return model


def save_processor(folder, kind, tokenizer, **settings):
    prefix = "Parakeet" if "Parakeet" in kind else "NemotronAsrStreaming"
    extractor = getattr(transformers, f"{prefix}FeatureExtractor")(feature_size=MELS)
    processor = getattr(transformers, f"{'Parakeet' if 'Parakeet' in kind else kind}Processor")
    processor(extractor, tokenizer, **settings).save_pretrained(folder)


def save_transducer(folder, kind):
    random_transducer(kind, len(PIECES), BLANK, PAD).save_pretrained(folder)
    save_processor(folder, kind, tokenizer())


def noises(*seconds):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(int(16000 * x)).astype(np.float32) for x in seconds]
