# ruff: noqa: RUF001
"""Scripts, hotwords and added tokens, from the sound to the transcript."""

import numpy as np
import pytest
import soundfile
import torch

from tone_parakeet import RATE, SYMBOLS, save_tone_model, speak, tone_model
from transduct.speech import Processor, Recognizer, _voice, add_tokens

# Tones are no voice, so a word with one doubtful token is kept only if it has many likely ones.
SAMPLES = speak([4, "ab1", 2, "cacacacab", ".", 20])[0]


def saved(folder, token, lead):
    """The tone model, which takes the tone of b for `token`, by a lead in nats."""
    save_tone_model(folder)
    model, processor, b = tone_model(), Processor(folder), SYMBOLS.index("b")
    add_tokens(model, processor, [token])
    winner, head = processor.tokenizer.convert_tokens_to_ids(token), model.joint.head
    with torch.no_grad():
        head.weight[winner], head.bias[winner] = head.weight[b], head.bias[b] + lead
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def test_the_warning_of_an_unknown_character_names_each_file(tmp_path):
    model = tone_model()
    save_tone_model(tmp_path)
    rows, head = [SYMBOLS.index(x) for x in ("<unk>", "b")], model.joint.head
    with torch.no_grad():
        head.weight[rows], head.bias[rows] = head.weight[rows[::-1]], head.bias[rows[::-1]]
    model.save_pretrained(tmp_path)
    paths = [tmp_path / name for name in ("one.wav", "two.wav")]
    for path in paths:
        soundfile.write(path, SAMPLES, RATE)
    with pytest.warns(UserWarning, match="no token for") as caught:
        list(Recognizer(tmp_path).transcribe_all(paths))
    assert [str(x.message).partition(": ")[0] for x in caught] == list(map(str, paths))


def heard(folder, **options):
    return Recognizer(folder, **options).transcribe(SAMPLES, sampling_rate=RATE).text


@pytest.mark.parametrize("beam", [1, 4])
def test_the_model_keeps_to_a_script(tmp_path, beam):
    folder = saved(tmp_path, "б", 5)
    assert heard(folder, beam=beam, script=["latin", "cyrillic"]) == "aб1 cacacacaб."
    assert heard(folder, beam=beam, script="LATIN", hotwords=["caб"]) == "ab1 cacacacab."


def test_a_hotword_in_capitals_and_an_added_token(tmp_path, monkeypatch):
    """The favoured word is a doubtful one, so it needs voice, which tones do not have."""
    monkeypatch.setattr(_voice.VoiceDetector, "finish", lambda _: np.arange(99) < 36)
    folder = saved(tmp_path, "<hash>", 0.5)
    assert heard(folder) == "a<hash>1 cacacaca<hash>."
    assert heard(folder, hotwords=["CACACACAB"]) == "a<hash>1 cacacacab."
