"""Parakeet's held-out word error before and after twelve steps of Trainer with a frozen encoder.

The speech is Asterisk's English prompts of 1 to 6 s, and Trainer has its default settings.
"""

import argparse
import random
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import transformers
from prompts import Prompt, spoken_prompts, word_errors
from targets import Figure, print_figures

import transduct.torch
from transduct._cli.bench import parakeet
from transduct.speech import read_samples

STEPS, BATCH_SIZE, HELD_OUT, RATE = 12, 8, 64, 16000


def figures(seed: int) -> Iterator[Figure]:
    prompts = [x for x in spoken_prompts().values() if 1 <= x.seconds <= 6]
    random.Random(seed).shuffle(prompts)
    model, processor = parakeet.load_model()
    transduct.torch.fuse(model).encoder.requires_grad_(False)

    def collate(batch: list[Prompt]) -> Any:
        audio, texts = [read_samples(x.path, RATE) for x in batch], [x.text for x in batch]
        return processor(audio, texts, sampling_rate=RATE)

    def word_error(found: Any) -> dict[str, float]:
        heard, said = (processor.batch_decode(x, skip_special_tokens=True) for x in found)
        errors, words = word_errors(said, heard)
        return {"wer": 100 * errors / words}

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.Seq2SeqTrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH_SIZE,
            predict_with_generate=True,
            remove_unused_columns=False,
            save_strategy="no",
            seed=seed,
        )
        trainer = transformers.Seq2SeqTrainer(
            model,
            settings,
            data_collator=collate,
            train_dataset=prompts[HELD_OUT:],
            eval_dataset=sorted(prompts[:HELD_OUT], key=lambda x: x.seconds),
            compute_metrics=word_error,
        )
        before = trainer.evaluate()["eval_wer"]
        trainer.train()
        yield (
            "word error after, beside that before, in %",
            trainer.evaluate()["eval_wer"],
            "<=",
            before,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0)
    sys.exit(print_figures([figures(parser.parse_args().seed)]))
