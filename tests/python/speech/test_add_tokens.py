# ruff: noqa: RUF001
"""`add_tokens`: the model keeps what it knew, and the result needs only transformers."""

import copy
import pickle

import peft
import pytest
import torch
import transformers

from tiny_transducers import BLANK, KINDS, PIECES, model_class, noises, save_transducer
from transduct import Decoder
from transduct.speech import Processor, add_tokens
from transduct.speech._model import load_network
from transduct.torch import fuse

pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
OLD = len(PIECES)
TEXT = "ёж всё Семёнов <hash> a<hash>b <hash>. sing ing über 10² AT&T “a” zoo azoo"


def loaded(folder, kind="ParakeetTDT", dtype=torch.float32):
    save_transducer(folder, kind)
    return model_class(kind).from_pretrained(folder, dtype=dtype), Processor(folder)


def heard(model, processor):
    inputs = processor(noises(1, 0.7), sampling_rate=16000).to(model.dtype)
    frames = model.get_audio_features(**inputs).pooler_output.detach()
    found = Decoder.from_model(model, max_symbols=20).decode(frames)
    return model.generate(**inputs).sequences.tolist(), [best.tokens for best, *_ in found]


@pytest.mark.parametrize(
    ("kind", "dtype", "is_fused"),
    [(x, torch.float32, x == KINDS[1]) for x in KINDS] + [(KINDS[0], torch.bfloat16, True)],
)
def test_the_model_keeps_what_it_knew(tmp_path, kind, dtype, is_fused):
    model, processor = loaded(tmp_path, kind, dtype)
    model = fuse(model) if is_fused else model
    before, old = heard(model, processor), copy.deepcopy(model)
    assert add_tokens(model, processor, ["ё", "<hash>", "a", "ё"]) == ["ё", "<hash>"]
    assert add_tokens(model, processor, ["ё"]) == []
    add_tokens(model, processor, ["ing", "ü", "²", "&", "“", " zoo"])
    kept = [*range(OLD), *range(OLD + 8, model.joint.head.out_features)]
    assert torch.equal(model.joint.head.weight[kept], old.joint.head.weight)
    assert torch.equal(model.joint.head.bias[kept], old.joint.head.bias)
    assert torch.equal(model.decoder.embedding.weight[:OLD], old.decoder.embedding.weight)
    for layer in (model.joint.head, model.decoder.embedding):
        for new, near in ((OLD, "е"), (OLD + 3, "u"), (OLD + 4, "2")):
            assert torch.equal(layer.weight[new], layer.weight[PIECES.index(near)])
    assert heard(model, processor) == before

    tokens = processor.tokens(TEXT)
    assert [tokens.count(OLD + i) for i in range(8)] == [3, 3, 2, 1, 1, 1, 2, 1]
    model.save_pretrained(tmp_path / "new")
    processor.save_pretrained(tmp_path / "new")
    plain = transformers.AutoProcessor.from_pretrained(tmp_path / "new")
    assert plain.blank_token_id == BLANK
    assert plain.decode([BLANK, *tokens], skip_special_tokens=True) == TEXT.replace("”", "“")
    assert plain.tokenizer.encode("всё Семёнов") == processor.tokens("всё Семёнов")
    assert Processor(tmp_path / "new").tokens(TEXT) == tokens
    assert heard(model_class(kind).from_pretrained(tmp_path / "new"), plain) == before


def test_new_tokens_are_learnt(tmp_path):
    model, processor = loaded(tmp_path)
    audio, text = noises(1), "ёж <hash> всё"
    stale = fuse(model)(**processor(audio, "a", 16000)).loss  # Its graph knows the old shapes.
    add_tokens(model, processor, ["ё", "<hash>"])
    optimizer, batch = torch.optim.Adam(model.parameters(), 0.03), processor(audio, text, 16000)
    for _ in range(80):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    assert stale.isfinite()
    generated, decoded = heard(model, processor)
    assert processor.decode(generated[0]) == processor.decode(decoded[0]) == text
    assert [word.text for word in processor.speller.read(decoded[0])] == text.split()


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("trained", [None, ["embedding", "head"]])
def test_an_adapter_is_saved_with_the_new_rows(tmp_path, kind, trained):
    model, processor = loaded(tmp_path / "base", kind)
    add_tokens(model, processor, ["ё", "<hash>"])
    model = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    settings = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=trained)
    adapted = peft.get_peft_model(fuse(model), settings)
    optimizer = torch.optim.SGD(adapted.parameters(), 0.1)
    adapted(**processor(noises(1), "ёж <hash>", 16000)).loss.backward()
    optimizer.step()
    adapted.save_pretrained(tmp_path / "adapter")
    processor.save_pretrained(tmp_path / "adapter")
    found = load_network(tmp_path / "adapter").state_dict()
    torch.testing.assert_close(found, adapted.merge_and_unload().state_dict())


def test_a_whole_alphabet_takes_little_probability(tmp_path):
    model, processor = loaded(tmp_path)
    batch = processor(noises(1), "the Room", 16000)
    before = fuse(model)(**batch).loss
    add_tokens(model, processor, [chr(0x4E00 + i) for i in range(1000)] + ["ბ"])
    assert torch.equal(
        model.joint.head.weight[OLD + 1000], model.joint.head.weight[PIECES.index("b")]
    )
    torch.testing.assert_close(model(**batch).loss, before, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "tokens", ["ё", None, *(["ё", x] for x in ("", " ", "a b", "<blank>", "<unk>", 5, "\ud800"))]
)
def test_an_invalid_request_changes_nothing(tmp_path, tokens):
    model, processor = loaded(tmp_path)
    with pytest.raises((TypeError, ValueError), match="token"):
        add_tokens(model, processor, tokens)
    assert model.config.vocab_size == len(model.decoder.embedding.weight) == OLD
    assert len(processor.tokenizer) == OLD


def test_parts_that_do_not_fit_are_refused(tmp_path):
    model, processor = loaded(tmp_path)
    add_tokens(model, processor, ["ё"])
    with pytest.raises(ValueError, match="do not belong together"):
        add_tokens(model, Processor(tmp_path), ["ё"])
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["head"]))
    for given in (adapted, model):
        with pytest.raises(TypeError, match="before peft"):
            add_tokens(given, processor, ["&"])
