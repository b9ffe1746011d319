"""Word error of the real Parakeet on all of Asterisk's English prompts that are speech.

The encoder's outputs are kept beside `parakeet8`'s, since making them takes most of the time.
"""

import gzip
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from real_model import model_and_processor
from runner import Page
from targets import Figure
from torch.nn.utils.rnn import pad_sequence

from transduct import Decoder
from transduct._cli.bench import parakeet

NOT_SPOKEN = re.compile(r"\[.*?\]|\(.*?\)|<.*?>")  # Descriptions of tones, and remarks.
SETTINGS = [(1, "float32"), (4, "float32"), (1, "bfloat16"), (4, "bfloat16")]


def words(text: str) -> str:
    """Letter case and punctuation do not count. How a number is written does."""
    return " ".join(re.findall(r"[\w']+", text.lower()))


def spoken_prompts() -> dict[str, str]:
    lines = gzip.decompress(parakeet.PROMPT_TEXT.read_bytes()).decode()
    listed = re.findall(r"^([\w/-]+): (.*)$", lines, re.M)
    spoken = {name: words(NOT_SPOKEN.sub(" ", text)) for name, text in listed}
    exists = {name for name in spoken if (parakeet.PROMPT_AUDIO / f"{name}.wav").exists()}
    return {name: text for name, text in spoken.items() if text and name in exists}


def encoded(model: Any, processor: Any, name: str, folder: Path) -> torch.Tensor:
    path = folder / f"{name.replace('/', '__')}.npy"
    if not path.exists():
        np.save(path, parakeet.encode(model, processor, [name])["encoder_out"][0].numpy())
    return torch.from_numpy(np.load(path))


def word_error(page: Page) -> Iterator[Figure]:
    import jiwer

    parakeet.check_sources()
    model, processor = model_and_processor(page.smoke)
    folder = (page.path if page.smoke else parakeet.cache_file()).with_name("prompts")
    folder.mkdir(parents=True, exist_ok=True)
    prompts = dict(list(spoken_prompts().items())[: 2 if page.smoke else None])
    said = list(prompts.values())
    frames = [encoded(model, processor, name, folder) for name in prompts]
    inputs = pad_sequence(frames, batch_first=True), [len(x) for x in frames]
    print(f"{len(said)} prompts, {sum(len(text.split()) for text in said):,} words")
    in_float32 = {}
    for beam, dtype in SETTINGS:
        found = Decoder.from_model(model, beam, weight_dtype=dtype).decode(*inputs)
        heard = [words(processor.decode(x[0].tokens, skip_special_tokens=True)) for x in found]
        tokens = [" ".join(["start", *map(str, x[0].tokens)]) for x in found]  # None is empty.
        edits = jiwer.process_words(in_float32.setdefault(beam, tokens), tokens)
        print(
            f"beam {beam}, {dtype}: word error {jiwer.wer(said, heard):.2%}, "
            f"{heard.count('')} empty, {sum(len(x[0].tokens) for x in found):,} tokens, "
            f"{edits.substitutions + edits.deletions + edits.insertions} of them not as in float32",
            flush=True,
        )
        yield f"beam {beam}, {dtype}: empty results", heard.count(""), "<=", 0
