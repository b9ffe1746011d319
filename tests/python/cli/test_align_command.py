"""`transduct align`, on transcripts as people write them."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tiny_parakeet import save_tiny_model
from tone_parakeet import RATE, SYMBOLS, speak, tokenizer
from transduct.speech._spelling import Speller


def aligned(command, text, *arguments):
    Path("a text.txt").write_bytes(text.encode())
    outcome = command("align", "talk.wav", "a text.txt", *arguments)
    assert outcome.status == 0
    words = json.loads(outcome.out)["words"]
    assert [word["word"] for word in words] == text.removeprefix("\ufeff").split()
    edges = [0, *(word[key] for word in words for key in ("start", "end"))]
    assert edges == sorted(edges)
    assert edges[-1] <= soundfile.info("talk.wav").duration
    assert all(word["start"] < word["end"] for word in words)
    return words


def times(words):
    return [(word["start"], word["end"]) for word in words]


@pytest.mark.parametrize(
    "text",
    [
        "ab bé'c a1. cab b",
        "\ufeff\r\n\r\nab\tbé'c  a1.\r\n\r\ncab\u00a0b\r\n",
        "ab\rbe\u0301\u2019c\ra1.\rcab\u2028b",
        "\u201cab\u201d (bé\u02bcc) a\uff11. c\u00adab\u200b \ufeffb",
        "AB BÉ'C A1. CAB B",
        "àb bé'ç a1 cab! b",
    ],
)
def test_other_ways_to_write_a_text_give_the_same_times(command, talk, text):
    words = aligned(command, text)
    assert times(words) == [(start, end) for _, start, end in talk]
    assert all(word["confidence"] > 0.9 for word in words)


def test_words_with_no_token_stand_between_their_neighbours(command, talk):
    words = aligned(command, "\u2014 ab bé'c a1. \u4f60\u597d & <unk> <|en|> ... cab b -->")
    spoken = [word for word in words if word["confidence"] > 0]
    assert times(spoken) == [(start, end) for _, start, end in talk]


def test_a_script_that_the_tokenizer_lacks_gives_a_warning(command, talk):
    Path("talk.txt").write_text("ab bé'c a1. \u4f60\u597d ... \u4eba cab b", encoding="utf-8")
    status, _, err = command("align", "talk.wav", "talk.txt")
    assert (status, err.count("\n")) == (0, 1)
    assert "warning: the model can't spell 2 of the 8 words, such as '\u4f60\u597d'" in err


@pytest.mark.filterwarnings("ignore:the model can't spell")
def test_text_is_never_a_control_token_and_digits_stay_in_their_word():
    speller = Speller(tokenizer(), SYMBOLS.index("<blank>"))
    tokens, words = speller.spell(["<blank>", "<pad>", "<unk>", "a1b"])
    assert [SYMBOLS[token] for token in tokens] == ["▁b", "a", "▁a", "▁a", "1", "b"]
    assert [word.spoken for word in words] == [[0, 1], [2], [], [3, 4, 5]]
    heard = [SYMBOLS.index(x) for x in ("▁a", "<|en|>", "a", "a", "<pad>", ".", "▁", "1")]
    assert speller.read(heard) == [("aaa.", [0, 2, 3], False), ("1", [7], True)]


def test_a_word_that_was_never_said_has_a_low_confidence(command, talk):
    words = aligned(command, "ab bé'c a1. éé cab b")
    assert words.pop(3)["confidence"] < 0.01
    assert times(words) == [(start, end) for _, start, end in talk]


def test_several_windows_and_long_silences(command):
    choices = np.random.default_rng(0).choice(["abc", "bé1", "éa'1", "c'b.", "aé"], 200).tolist()
    script = [item for word in choices for item in (word, 2)]
    samples, wanted = speak([100, *script[:200], 1000, *script[200:], 100])
    soundfile.write("talk.wav", samples, RATE)
    words = aligned(command, " ".join(choices))
    assert times(words) == [(start, end) for _, start, end in wanted]


@pytest.mark.parametrize("samples", [np.zeros(RATE), np.full(100, 0.5)], ids=["silent", "short"])
def test_every_word_gets_a_time_whatever_the_audio(command, samples):
    soundfile.write("talk.wav", samples, RATE)
    assert all(word["confidence"] < 0.1 for word in aligned(command, "ab ba cab b"))


def test_another_recordings_transcript_gives_one_line_of_warning(command, talk):
    Path("talk.txt").write_text(30 * "éé 11 cc ", encoding="utf-8")
    status, out, err = command("align", "talk.wav", "talk.txt")
    assert (status, len(json.loads(out)["words"])) == (0, 90)
    assert err.startswith("transduct: talk.wav: warning: ")
    assert err.count("\n") == 1


@pytest.mark.parametrize("kind", ["TDT", "RNNT"])
def test_a_random_model_whose_tokens_are_letters(command, talk, kind):
    save_tiny_model("random", kind)
    words = aligned(command, "Any text, at 9 <s> all", "--model", "random")
    assert [word["confidence"] > 0 for word in words] == [True, True, True, False, True, True]


def trained_speller(kind):
    """It knows the words of one line. Its blank follows its last token."""
    trained = Tokenizer(models.BPE(unk_token=None if kind == "no unknown" else "<unk>"))
    trained.pre_tokenizer, trained.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", "</s>"])
    if kind == "words":
        trained.model = models.WordLevel(unk_token="<unk>")
        trainer = trainers.WordLevelTrainer(special_tokens=["<unk>"])
    elif kind == "bytes":
        trained.pre_tokenizer, trained.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
        trainer.initial_alphabet = pre_tokenizers.ByteLevel.alphabet()
    elif kind == "end token":
        trained.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    trained.train_from_iterator(["THE CAFE" if kind == "capitals" else "the cafe"], trainer)
    wrapped = transformers.ParakeetTokenizer(tokenizer_object=trained, unk_token="<unk>")
    return Speller(wrapped, len(wrapped)), trained


@pytest.mark.filterwarnings("ignore:the model can't spell")
@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        ("words", ["the", "cafe", ""]),
        ("end token", ["the", "cafe", ""]),
        ("no unknown", ["the", "cafe", ""]),
        ("capitals", ["THE", "CAFE", ""]),
        ("bytes", ["The", "café", "\u4f60"]),
    ],
)
def test_other_kinds_of_tokenizer(kind, wanted):
    speller, trained = trained_speller(kind)
    tokens, words = speller.spell(["The", "café,", "\u4f60"])
    assert [trained.decode([tokens[i] for i in x.spoken]).strip() for x in words] == wanted
