"""The workload `parakeet8`: real speech through a real model, encoded once and then cached.

The benchmarks of the fused loss and of the decoder both use it. The model is NVIDIA's Parakeet TDT
(CC BY 4.0). The speech is eight English voice prompts of the Asterisk telephone system (Allison
Smith, CC BY-SA 3.0).
"""

import gzip
import importlib.util
import os
import pickle
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from transduct._runtime.whole_files import whole_file
from transduct.speech._audio import read_samples

MODEL = "nvidia/parakeet-tdt-0.6b-v3"
PROMPTS = (
    "demo-congrats",
    "priv-callee-options",
    "basic-pbx-ivr-main",
    "demo-echotest",
    "conf-adminmenu-18",
    "screen-callee-options",
    "vm-options",
    "demo-abouttotry",
)
PROMPT_TEXT = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
PROMPT_AUDIO = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
_PROMPT_RATE = 8000  # Hz.
_LIBRARIES = ("transformers", "scipy", "av")


class EncodedBatch(TypedDict):
    """Arguments of `joint_rnnt_loss`."""

    encoder_out: Tensor
    predictor_out: Tensor
    weight: Tensor
    bias: Tensor
    targets: Tensor
    logit_lengths: Tensor
    target_lengths: Tensor
    blank: int
    durations: list[int]


def check_sources() -> None:
    """Raise ValueError if a library or the speech is missing."""
    for library in _LIBRARIES:
        if importlib.util.find_spec(library) is None:
            raise ValueError(f"parakeet8 needs {library}: pip install 'transduct[speech]'")
    if not (PROMPT_TEXT.exists() and PROMPT_AUDIO.exists()):
        raise ValueError(
            "parakeet8 needs its speech: apt-get install asterisk-core-sounds-en "
            "asterisk-core-sounds-en-wav"
        )


def load_model() -> tuple[Any, Any]:
    """The model and its processor, from the model hub's cache or else by download."""
    import transformers

    from transduct.speech import Processor

    try:
        return transformers.ParakeetForTDT.from_pretrained(MODEL), Processor(MODEL)
    except OSError as error:
        cause = str(error).partition("\n")[0]
        raise OSError(f"parakeet8 needs the model {MODEL} (2.5 GB): {cause}") from error


def read_prompt(name: str, sample_rate: int) -> tuple[Any, str]:
    """A prompt's samples and its transcript."""
    from scipy.signal import resample_poly

    lines = gzip.decompress(PROMPT_TEXT.read_bytes()).decode()
    transcripts = dict(re.findall(r"^([\w/-]+): (.*)$", lines, re.M))  # Lines of "name: text".
    samples = read_samples(PROMPT_AUDIO / f"{name}.wav", _PROMPT_RATE)
    return resample_poly(samples, sample_rate, _PROMPT_RATE), transcripts[name]


@torch.no_grad()
def encode(model: Any, processor: Any, prompts: Sequence[str]) -> EncodedBatch:
    """Run the model's encoder and predictor on the prompts, and pad the outputs into one batch.

    Each prompt goes through the model alone, so that padding can't change its outputs.
    The labels are those of transformers' tokenizer, which define the workload.
    """
    sample_rate = processor.feature_extractor.sampling_rate
    encoded, predicted, targets = [], [], []
    for name in prompts:
        samples, text = read_prompt(name, sample_rate)
        inputs = processor(samples, sampling_rate=sample_rate)
        labels = processor.tokenizer.encode(text)
        history = torch.tensor([[model.config.blank_token_id, *labels]])
        output = model.get_audio_features(inputs.input_features, inputs.attention_mask)
        encoded.append(output.pooler_output[0, : output.attention_mask.sum()])
        predicted.append(model.decoder(history)[0])
        targets.append(torch.tensor(labels, dtype=torch.int32))
    return {
        "encoder_out": pad_sequence(encoded, batch_first=True),
        "predictor_out": pad_sequence(predicted, batch_first=True),
        "weight": model.joint.head.weight.detach().clone(),
        "bias": model.joint.head.bias.detach().clone(),
        "targets": pad_sequence(targets, batch_first=True),
        "logit_lengths": torch.tensor([len(x) for x in encoded], dtype=torch.int32),
        "target_lengths": torch.tensor([len(x) for x in targets], dtype=torch.int32),
        "blank": model.config.blank_token_id,
        "durations": list(model.config.durations),
    }


def cache_file() -> Path:
    """Where the encoded batch is kept."""
    folder = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(folder) / "transduct" / "parakeet8.pt"


def _store(batch: EncodedBatch, path: Path) -> None:
    with whole_file(path, makes_folder=True) as file:
        torch.save(batch, file)


def parakeet8() -> EncodedBatch:
    """The cached batch. If that is missing or damaged, it is made anew."""
    path = cache_file()
    try:
        cached: EncodedBatch = torch.load(path, weights_only=True)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError):
        check_sources()
    else:
        return cached
    model, processor = load_model()
    print(f"Encoding parakeet8, to keep in {path}", file=sys.stderr)
    batch = encode(model, processor, PROMPTS)
    try:
        _store(batch, path)
    except (OSError, RuntimeError) as error:
        print(f"transduct: parakeet8 is not cached: {error}", file=sys.stderr)
    return batch
