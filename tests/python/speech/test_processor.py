# ruff: noqa: RUF001
"""`Processor`: transformers' call, with labels that are the model's own tokens."""

import pickle
import re

import pytest
import torch
import transformers

from tiny_transducers import BLANK, KINDS, PIECES, model_class, noises, save_transducer
from transduct.speech import Processor
from transduct.torch import fuse

TEXTS = ["Room 101, the 15th", "a", ""]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {kind: tmp_path_factory.mktemp(kind) for kind in KINDS}
    for kind, folder in found.items():
        save_transducer(folder, kind)
    return found


@pytest.fixture(scope="module")
def processor(folders):
    return Processor(folders["ParakeetTDT"])


def test_digits_keep_their_spaces(processor):
    tokens = processor.tokens(" Room  101, the\n15th")
    assert " ".join(PIECES[x] for x in tokens) == "▁Roo m ▁ 1 0 1 , ▁th e ▁ 1 5 th"
    assert processor.decode(tokens) == "Room 101, the 15th"


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ('it’s “so” «a» „b“ "c" ‹d›', "it's 'so' 'a' 'b' 'c' 'd'"),
        ("a — b–c −5 e‑mail", "a - b-c -5 e-mail"),
        ("so… ﬁne，Ａ。", "so... fine,A."),
        ("a\u00a0b\u202f5\u2009%\u3000c", "a b 5 % c"),
        ("cafe\u0301 \u0438\u0306", "café й"),
        ("\ufeffco\u00adop\u200b \u200e a", "coop a"),
    ],
)
def test_typographic_marks_become_the_models_own(processor, given, written):
    assert processor.tokens(given) == processor.tokens(written)
    assert processor.decode(processor.tokens(given)) == written
    assert processor.missing_characters([given]) == []


@pytest.mark.parametrize("character", ";(&ёÉ²½™▁\u0301\u200c\x00\ud800\U000f0000你😀")
def test_a_character_without_a_token_is_shown(processor, character):
    text = f"a 10{character}5 b"
    with pytest.raises(ValueError, match=re.escape(f"no token for {character!r}")):
        processor(text=["a", text])
    assert processor.missing_characters(["a", text, text]) == [character]


@pytest.mark.parametrize("text", ["<unk>", "a<blank>", "<pad>", "<|en|>"])
def test_text_is_never_a_control_token(processor, text):
    with pytest.raises(ValueError, match="'<'"):
        processor.tokens(text)


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_costs_what_its_utterances_do(folders, kind, tmp_path):
    """So the padding is right, also once the processor is saved alone, or pickled."""
    Processor(folders[kind]).save_pretrained(tmp_path)
    processor = Processor(tmp_path)
    processor.tokens("a")
    processor = pickle.loads(pickle.dumps(processor))
    audio = noises(1, 1, 1)
    batch = processor(audio, TEXTS, sampling_rate=16000)
    assert processor.batch_decode(batch["labels"]) == TEXTS
    assert batch["decoder_input_ids"].tolist() == [[BLANK, *x] for x in batch["labels"].tolist()]
    theirs = transformers.AutoProcessor.from_pretrained(tmp_path)(audio, TEXTS, 16000)
    assert batch.keys() == theirs.keys()
    torch.testing.assert_close(batch["input_features"], theirs["input_features"])

    model = model_class(kind).from_pretrained(folders[kind])
    plain = model(**batch, reduction="sum").loss if "Parakeet" in kind else None
    fuse(model)
    pairs = zip(audio, TEXTS, strict=True)
    alone = sum(model(**processor(*x, 16000), reduction="sum").loss for x in pairs)
    torch.testing.assert_close(model(**batch, reduction="sum").loss, alone)
    if plain is not None:
        torch.testing.assert_close(plain, alone)


def test_audio_alone_text_alone_and_keywords(processor, folders):
    assert set(processor(noises(1)[0], sampling_rate=16000)) == {"input_features", "attention_mask"}
    assert processor(text="a 1")["labels"].tolist() == [processor.tokens("a 1")]
    assert processor(text=TEXTS, pad_to_multiple_of=8)["labels"].shape == (3, 16)
    options = {"padding": "max_length", "max_length": 20, "return_tensors": "np"}
    assert processor(noises(1), "a", 16000, text_kwargs=options)["labels"].shape == (1, 20)
    lists = processor(text=TEXTS, padding=False, return_tensors=None)["labels"]
    assert lists == [processor.tokens(x) for x in TEXTS]
    prompted = Processor(folders["Nemotron3_5Asr"])
    inputs = prompted(noises(1), "a", sampling_rate=16000, language="de-DE")
    assert inputs["prompt_ids"].tolist() == [prompted.prompt_dictionary["de-DE"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "audio, text or both"),
        ({"audio": noises(1, 1), "text": "a", "sampling_rate": 16000}, "2 recordings but 1 texts"),
        ({"audio": noises(1), "sampling_rate": 8000}, "sampling rate"),
        ({"text": TEXTS, "padding_side": "left"}, "on the right"),
        ({"text": TEXTS, "padding": False}, "need padding"),
        ({"text": ["a", None]}, "must be a str"),
    ],
)
def test_bad_calls(processor, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        processor(**arguments)
