# ruff: noqa: RUF001
"""Scripts, hotwords and added tokens, from the sound to the transcript."""

import pytest
import torch

from tone_parakeet import RATE, SYMBOLS, save_tone_model, speak, tone_model
from transduct.speech import Processor, Recognizer, add_tokens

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


def heard(folder, **options):
    return Recognizer(folder, **options).transcribe(SAMPLES, sampling_rate=RATE).text


@pytest.mark.parametrize("beam", [1, 4])
def test_the_model_keeps_to_a_script(tmp_path, beam):
    folder = saved(tmp_path, "б", 5)
    assert heard(folder, beam=beam, script=["latin", "cyrillic"]) == "aб1 cacacacaб."
    assert heard(folder, beam=beam, script="LATIN", hotwords=["caб"]) == "ab1 cacacacab."


def test_a_hotword_in_capitals_and_an_added_token(tmp_path):
    folder = saved(tmp_path, "<hash>", 0.5)
    assert heard(folder) == "a<hash>1 cacacaca<hash>."
    assert heard(folder, hotwords=["CACACACAB"]) == "a<hash>1 cacacacab."
