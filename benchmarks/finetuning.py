"""What `finetune` gains and forgets with the real model, on Asterisk's prompts of up to 30 s.

Three quarters of a language's prompts go into the manifest. The word error is that of the other
quarter, which plays no part in choosing the model. Settings are the defaults unless said.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from prompts import Prompt, shuffled, word_errors
from targets import Figure, print_figures

import transduct
from transduct.speech import Processor, check, finetune
from transduct.speech._model import SpeechModel, load_network
from transduct.speech._recognizer import DEFAULT_MODEL
from transduct.speech._tuning.frames import FrameCache
from transduct.speech._tuning.parameters import digests_of
from transduct.speech._tuning.utterances import Utterance, digest_of_file

YO, YE = "\u0451", "\u0435"
HARD = {"learning_rate": 4e-3}


def split(language: str, seed: int) -> tuple[list[Prompt], list[Prompt]]:
    prompts = [x for x in shuffled(language, seed) if x.seconds <= 30]
    return prompts[len(prompts) // 4 :], prompts[: len(prompts) // 4]


class Bench:
    """The encoder is frozen in every run, so each prompt is encoded once for all the models."""

    def __init__(self, folder: Path, cache: Path) -> None:
        self.folder, self.cache, self.tuned = folder, cache, folder / "tuned"
        self.start = load_network(DEFAULT_MODEL), Processor(DEFAULT_MODEL)
        self.frames = FrameCache(cache, SpeechModel(DEFAULT_MODEL), digests_of(*self.start)[0])

    def manifest(self, prompts: Sequence[Prompt]) -> Path:
        lines = (json.dumps({"audio_filepath": str(x.path), "text": x.text}) for x in prompts)
        (self.folder / "train.jsonl").write_text("\n".join(lines))
        return self.folder / "train.jsonl"

    def tune(self, manifest: Path, **options: Any) -> tuple[Any, Processor]:
        shutil.rmtree(self.tuned, ignore_errors=True)
        result = finetune(manifest, self.tuned, cache=self.cache, **options)
        errors = " ".join(f"{100 * x:.1f}" for x in result.word_errors.values())
        print(
            f"  step {result.best_step} is saved; the run's own word errors: {errors}", flush=True
        )
        network, encoder = load_network(self.tuned), self.start[0].encoder.state_dict()
        assert all(
            torch.equal(x, encoder[name]) for name, x in network.encoder.state_dict().items()
        )
        return network, Processor(self.tuned)

    @torch.no_grad()
    def hear(self, model: tuple[Any, Processor], prompts: Sequence[Prompt]) -> list[str]:
        network, processor = model
        paths = [str(x.path) for x in prompts]
        lines = [Utterance(x, None, x, 0.0, None, "", digest_of_file(x)) for x in paths]
        self.frames.fill(lines)
        self.frames.release_encoder()
        decoder = transduct.Decoder.from_model(network)
        frames = (network.encoder_projector(self.frames.frames(x).float()) for x in lines)
        return [processor.decode(decoder.decode(x[None])[0][0].tokens) for x in frames]

    def errors(self, name: str, tuned: Any, prompts: Sequence[Prompt]) -> tuple[float, float]:
        """The word error in %, before and after."""
        found = []
        for model in (self.start, tuned):
            heard = zip(prompts, self.hear(model, prompts), strict=True)
            wrong, words = map(
                sum, zip(*(word_errors([x.text], [y]) for x, y in heard), strict=True)
            )
            found.append(100 * wrong / words)
        print(f"  {name}: from {found[0]:.1f} to {found[1]:.1f} % of {words} words", flush=True)
        return found[0], found[1]

    def fall(self, name: str, tuned: Any, prompts: Sequence[Prompt]) -> Figure:
        before, after = self.errors(name, tuned, prompts)
        return f"{name}: fall in %", 100 * (1 - after / before), ">=", 30

    def rise(self, name: str, tuned: Any, prompts: Sequence[Prompt], most: float) -> Figure:
        before, after = self.errors(name, tuned, prompts)
        return f"{name}: rise in points", after - before, "<=", most


def russian(bench: Bench, seeds: Sequence[int]) -> Iterator[Figure]:
    for seed in seeds:
        training, test = split("ru", seed)
        tuned = bench.tune(bench.manifest(training))
        yield bench.fall(f"Russian, split {seed}", tuned, test)
        yield bench.rise("English after it", tuned, split("en", 0)[1], 2)
        for language in ("es", "fr", "it"):
            bench.errors(f"{language} after it", tuned, split(language, 0)[1])


def others(bench: Bench, seeds: Sequence[int]) -> Iterator[Figure]:
    for language in ("es", "fr", "it"):
        training, test = split(language, seeds[0])
        tuned = bench.tune(bench.manifest(training))
        yield bench.rise(f"{language}, tuned on it", tuned, test, 1)
        yield bench.rise("English after it", tuned, split("en", 0)[1], 2)


def checked(bench: Bench, seeds: Sequence[int]) -> Iterator[Figure]:
    training, test = split("ru", seeds[0])
    manifest = bench.folder / "checked.jsonl"
    check(bench.manifest(training), manifest)
    yield bench.fall(f"Russian, split {seeds[0]}, after check", bench.tune(manifest), test)


def keep(bench: Bench, seeds: Sequence[int]) -> Iterator[Figure]:
    """At four times the learning rate, without and with English speech to keep."""
    (training, test), (spare, english) = split("ru", seeds[0]), split("en", 0)
    tuned = bench.tune(bench.manifest(training), **HARD)
    bench.errors("Russian without --keep", tuned, test)
    bench.errors("English without --keep", tuned, english)
    tuned = bench.tune(bench.manifest(training), keep=[x.path for x in spare[:150]], **HARD)
    bench.errors("Russian with --keep", tuned, test)
    yield bench.rise("English with --keep", tuned, english, 2)


def spelling(bench: Bench, seeds: Sequence[int]) -> Iterator[Figure]:
    """The last word of each text is put in curly quotes. A word that ever has yo always gets it."""
    with_yo = rf"\w*{YO}\w*"
    parts = split("ru", seeds[0])
    texts = " ".join(x.text.lower() for part in parts for x in part)
    dotted = {x.replace(YO, YE): x for x in re.findall(with_yo, texts)}

    def rewrite(prompt: Prompt) -> Prompt:
        text = re.sub(r"\w+", lambda x: dotted.get(x[0], x[0]), prompt.text)
        return prompt._replace(text=re.sub(r"(\w+)(\W*)$", "\u201c\\1\u201d\\2", text))

    training, test = ([*map(rewrite, part)] for part in parts)
    tuned = bench.tune(bench.manifest(training))
    heard = [x.lower() for x in bench.hear(tuned, test)]
    for name, pattern in (("numbers", r"\b\d+\b"), ("words with yo", with_yo)):
        is_same = [
            word in re.findall(pattern, line)
            for prompt, line in zip(test, heard, strict=True)
            for word in re.findall(pattern, prompt.text.lower())
        ]
        print(f"  {name}: {sum(is_same)} of {len(is_same)} are written as given")
    mark = tuned[1].speller.written("\u201c")
    print(f"  {sum(mark in x for x in heard)} of {len(heard)} lines have the model's quote, {mark}")
    strays = [x for x in heard if re.search("<unk>|[\u201c\u201d]", x)]
    yield "lines with <unk> or a curly quote", len(strays), "<=", 0


if __name__ == "__main__":
    parts = {x.__name__: x for x in (russian, others, checked, keep, spelling)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 7], help="for splits")
    parser.add_argument("--cache", type=Path, help="keep the encoded prompts here")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), arguments.cache or Path(folder, "cache"))
        sys.exit(print_figures(parts[x](bench, arguments.seeds) for x in arguments.parts))
