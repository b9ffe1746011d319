"""A fused model inside transformers' Trainer and Seq2SeqTrainer."""

import copy
import functools
import os
import subprocess
import sys

import peft
import pytest
import torch
import transformers

import transduct
from tiny_parakeet import BLANK, PAD, tiny_batch, tiny_model
from transduct.torch import fuse

KINDS = ["TDT", "RNNT"]


def rows_of(kind="TDT", seeds=(0,)):
    batches = [tiny_batch(kind, seed) for seed in seeds]
    return [{name: x[b] for name, x in batch.items()} for batch in batches for b in range(3)]


def arguments(folder, cls=transformers.TrainingArguments, **settings):
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "report_to": "none"}
    plain_steps = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1}
    return cls(folder, **quiet | plain_steps | settings)


def without_chance(kind="TDT", reduction=None):
    """An utterance's cost depends neither on dropout nor on the rest of its batch."""
    model = tiny_model(kind)
    for module in model.modules():
        for name in ("dropout", "activation_dropout", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    model.encoder.requires_grad_(False)
    if reduction:
        model.loss_function = functools.partial(model.loss_function, reduction=reduction)
    return model


def train(model, rows, folder, **settings):
    trainer = transformers.Trainer(model, arguments(folder, **settings), train_dataset=rows)
    return trainer.train().training_loss, model.state_dict()


def one_step_by_hand(model, rows):
    loss = model.eval()(**transformers.default_data_collator(rows)).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return loss.item(), model.state_dict()


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_and_evaluates_as_unfused(kind, tmp_path):
    rows = [row | {"unused": 0} for row in rows_of(kind)]
    settings = {"max_steps": 2, "gradient_checkpointing": True, "save_strategy": "steps"}
    results = []
    for model in fuse(tiny_model(kind)), tiny_model(kind):
        trainer = transformers.Trainer(
            model, arguments(tmp_path, **settings), train_dataset=rows * 4, eval_dataset=rows
        )
        before = trainer.evaluate()["eval_loss"]
        results.append([before, trainer.train().training_loss, trainer.evaluate()["eval_loss"]])
        assert trainer.predict(rows).metrics["test_loss"] == pytest.approx(results[-1][2])
    assert results[0] == pytest.approx(results[1], rel=1e-4)
    assert results[0][2] < results[0][0]


def test_a_frozen_encoder_stays_as_it_is(tmp_path):
    model = fuse(tiny_model())
    before = copy.deepcopy(model.encoder.requires_grad_(False).state_dict())
    train(model, rows_of(), tmp_path, max_steps=3)
    torch.testing.assert_close(model.encoder.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "reduction"), [("TDT", None), ("RNNT", None), ("TDT", "mean_batch"), ("RNNT", "sum")]
)
@pytest.mark.parametrize("size", [1, 4, 6], ids=["ones", "uneven", "whole"])
def test_accumulated_batches_equal_one_batch(kind, reduction, size, tmp_path):
    rows = rows_of(kind, seeds=(0, 1))
    settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 6}
    found = train(fuse(without_chance(kind, reduction)), rows, tmp_path, **settings)
    assert_same(found, one_step_by_hand(without_chance(kind, reduction), rows))


def test_accumulation_when_the_model_is_fused_after_its_trainer_is_made(tmp_path):
    model, rows = without_chance("RNNT"), rows_of("RNNT")
    settings = arguments(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=3)
    trainer = transformers.Trainer(model, settings, train_dataset=rows)
    fuse(model)
    found = trainer.train().training_loss, model.state_dict()
    assert_same(found, one_step_by_hand(without_chance("RNNT"), rows))


def test_accumulation_with_a_compute_loss_of_ones_own(tmp_path):
    class OwnTrainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**{name: x.to("cpu") for name, x in inputs.items()}).loss

    model, rows = fuse(without_chance("RNNT")), rows_of("RNNT")
    settings = arguments(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=3)
    found = OwnTrainer(model, settings, train_dataset=rows).train().training_loss
    assert_same((found, model.state_dict()), one_step_by_hand(without_chance("RNNT"), rows))
    lone = transformers.default_data_collator(rows[:1])
    assert model.train()(**lone).loss == model.eval()(**lone).loss


def test_accumulation_when_the_model_is_a_part_of_another(tmp_path):
    class Whole(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.part = fuse(without_chance())

        def forward(self, **batch):
            return self.part(**batch)

    whole, settings = Whole(), {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
    loss, _ = train(whole, rows_of(), tmp_path, remove_unused_columns=False, **settings)
    assert_same((loss, whole.part.state_dict()), one_step_by_hand(without_chance(), rows_of()))


def test_accumulation_with_lora(tmp_path):
    def adapted():
        config = peft.LoraConfig(r=2, target_modules=["decoder_projector"])
        return peft.get_peft_model(without_chance("RNNT"), config)

    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
    found = train(fuse(adapted()), rows_of("RNNT"), tmp_path, **settings)
    assert_same(found, one_step_by_hand(adapted(), rows_of("RNNT")))


def test_two_ranks_equal_one_batch(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    path = os.pathsep.join(sys.path)
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": path,
    }
    subprocess.run(
        [*launcher, *meeting, __file__, tmp_path], env=environment, check=True, timeout=200
    )


def train_as_one_of_two_ranks(folder):
    rows = rows_of("RNNT", seeds=(0, 1))[:4]
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    _, weights = train(fuse(without_chance("RNNT")), rows, folder, ddp_backend="gloo", **settings)
    assert_same(weights, one_step_by_hand(without_chance("RNNT"), rows)[1])


@pytest.mark.parametrize(("kind", "beam"), [("TDT", None), ("RNNT", None), ("TDT", 3)])
def test_seq2seq_trainer_gives_the_tokens_heard_at_each_evaluation(kind, beam, tmp_path):
    model, rows, seen = fuse(tiny_model(kind)), rows_of(kind), []
    generation_config = copy.deepcopy(model.generation_config)

    def compute_metrics(found):
        seen.append([[[x for x in row if x not in (-100, PAD, BLANK)] for row in y] for y in found])
        return {"tokens": sum(map(len, seen[-1][0]))}

    settings = {"predict_with_generate": True, "generation_num_beams": beam, "max_steps": 2}
    settings |= {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 2}
    trainer = transformers.Seq2SeqTrainer(
        model,
        arguments(
            tmp_path, transformers.Seq2SeqTrainingArguments, **settings | {"learning_rate": 1e-3}
        ),
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=compute_metrics,
    )
    trainer.train()

    batch = tiny_batch(kind)
    encoded = model.eval().get_audio_features(batch["input_features"], batch["attention_mask"])
    decoder = transduct.Decoder.from_model(model, beam or 1)
    found = decoder.decode(encoded.pooler_output, encoded.attention_mask.sum(1))
    heard = [[x for x in best.tokens if x != PAD] for best, *_ in found]
    assert len(seen) == 2 and any(heard)
    assert seen[-1] == [heard, [[x for x in row if PAD < x < BLANK] for row in batch["labels"]]]
    assert trainer.state.log_history[-2]["eval_loss"] > 0
    assert model.generation_config == generation_config

    unlabelled = [
        {name: row[name] for name in ("input_features", "attention_mask")} for row in rows
    ]
    predictions = trainer.predict(unlabelled).predictions
    assert [[x for x in row if x not in (-100, PAD)] for row in predictions] == heard
    with pytest.raises(ValueError, match="has no repetition_penalty"):
        trainer.predict(rows, repetition_penalty=2.0)


def test_each_evaluation_builds_one_decoder_from_the_current_weights(tmp_path, monkeypatch):
    model, built = fuse(tiny_model("TDT")), []

    def counting(*given):
        built.append(given)
        return transduct.Decoder.from_model(*given)

    monkeypatch.setattr(type(model), "_decoder_of", staticmethod(counting))
    settings = {"predict_with_generate": True, "per_device_eval_batch_size": 1}
    trainer = transformers.Seq2SeqTrainer(
        model, arguments(tmp_path, transformers.Seq2SeqTrainingArguments, **settings)
    )
    trainer.predict(rows_of())
    assert len(built) == 1

    favoured = BLANK - 1
    with torch.no_grad():
        model.joint.head.bias[favoured] = 1e4
    assert set(trainer.predict(rows_of()).predictions.flat) - {-100, PAD} == {favoured}
    assert len(built) == 2


if __name__ == "__main__":
    train_as_one_of_two_ranks(sys.argv[1])
