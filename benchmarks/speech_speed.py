"""Speed, memory, start-up and each dtype's word error of `transduct.speech`, with the real model.

It needs Asterisk's prompts: see prompts.py. To imitate a CPU without bfloat16, set
ONEDNN_MAX_CPU_ISA=AVX512_CORE_VNNI or AVX512_CORE. For one with AVX2 alone, set
ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 ATEN_CPU_CAPABILITY=avx2.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import av
import numpy as np
import prompts
import soundfile
from targets import Figure, print_figures

MODEL, MODEL_RATE = "nvidia/parakeet-tdt-0.6b-v3", 16000
GAP_SECONDS, REFERENCE_WINDOW_SECONDS = 0.3, 30


def workload() -> list[prompts.Prompt]:
    return [x for x in prompts.shuffled("en", seed=0) if 2 <= x.seconds <= 8][:40]


def write_joined(path: Path, chosen: Sequence[prompts.Prompt]) -> Path:
    samples, _ = prompts.join(
        [x.samples() for x in chosen], [prompts.gap(GAP_SECONDS)] * len(chosen)
    )
    soundfile.write(path, samples, prompts.RATE)
    return path


def read_for_model(path: Path) -> np.ndarray:
    resampler = av.AudioResampler("flt", "mono", MODEL_RATE)
    with av.open(path) as file:
        frames = [x for frame in (*file.decode(audio=0), None) for x in resampler.resample(frame)]
    return np.concatenate([x.to_ndarray()[0] for x in frames])


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def speed(folder: Path, dtype: str) -> Iterator[Figure]:
    """The whole call, from files to words, beside the encoder alone on ready features."""
    import torch
    import transformers

    from transduct.speech import Recognizer
    from transduct.speech._model.precision import has_bfloat16

    network = transformers.ParakeetForTDT.from_pretrained(MODEL, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    recognizer = Recognizer(MODEL, "cpu", dtype)

    @torch.inference_mode()
    def reference_seconds(pieces: Sequence[np.ndarray]) -> float:
        features = [processor(x, sampling_rate=MODEL_RATE) for x in pieces]
        return sum(seconds_of(partial(network.encoder, **x)) for x in features)

    files = [x.path for x in workload()]
    joined = write_joined(folder / "long.wav", workload())
    whole, step = read_for_model(joined), REFERENCE_WINDOW_SECONDS * MODEL_RATE
    windows = [whole[first : first + step] for first in range(0, len(whole), step)]
    recognizer.transcribe(files[0])
    reference_seconds([read_for_model(files[0])])
    bar = 0.5 if has_bfloat16(torch.device("cpu")) else 0.75
    for name, pieces, work in (
        ("long", windows, lambda: recognizer.transcribe(joined)),
        ("short", [*map(read_for_model, files)], lambda: list(recognizer.transcribe_all(files))),
    ):
        ours, reference = seconds_of(work), reference_seconds(pieces)
        audio = sum(map(len, pieces)) / MODEL_RATE
        print(
            f"{name}: {audio:.0f} s of audio in {ours:.2f} s; the encoder alone {reference:.2f} s"
        )
        yield f"{name}, time over the float32 encoder's", ours / reference, "<=", bar


def run_command(title: str, audio: Path, checkout: Path | None) -> None:
    """Print the wall time and the peak resident memory of `transduct transcribe`."""
    environment = os.environ | ({"PYTHONPATH": str(checkout / "python")} if checkout else {})
    command = [sys.executable, "-m", "transduct", "transcribe", str(audio), "--model", MODEL]
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        words = len(process.stdout.read().split())
        seconds = time.perf_counter() - start
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    print(
        f"{checkout or 'here'}, {title}: {seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s "
        f"of processor time, {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {words} words",
        flush=True,
    )


def transcripts(chosen: Sequence[prompts.Prompt], dtype: str, kept: Path) -> dict[str, str]:
    """Each prompt by itself. They are kept, since float32 takes minutes."""
    from transduct.speech import Recognizer

    instructions = "" if dtype == "float32" else os.environ.get("ONEDNN_MAX_CPU_ISA", "")
    path = kept / f"{chosen[0].language}-{dtype}{instructions}.json"
    texts: dict[str, str] = json.loads(path.read_text()) if path.exists() else {}
    if lacking := [x for x in chosen if x.name not in texts]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results = Recognizer(MODEL, "cpu", dtype).transcribe_all(x.path for x in lacking)
            texts |= {x.name: result.text for x, result in zip(lacking, results, strict=True)}
        kept.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(texts))
    return texts


def word_error(
    chosen: Sequence[prompts.Prompt], dtypes: Sequence[str], kept: Path
) -> Iterator[Figure]:
    percent = {}
    for dtype in ("float32", *dtypes):
        heard = transcripts(chosen, dtype, kept)
        errors, words = np.sum([prompts.word_errors([x.text], [heard[x.name]]) for x in chosen], 0)
        percent[dtype] = 100 * errors / words
        print(f"{dtype}: {errors} errors in {words} words, {percent[dtype]:.2f} %")
        if dtype != "float32":
            yield f"{dtype}, points above float32", percent[dtype] - percent["float32"], "<=", 0.2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--speed", action="store_true", help="`long` and `short` beside the float32 encoder")
    add("--dtype", default="auto", help="for --speed")
    add("--command", action="store_true", help="the command's time and memory: a prompt, `long`")
    add("--hour", action="store_true", help="the command's time and memory for an hour of speech")
    add("--before", type=Path, help="another checkout, built, for --command and --hour")
    add("--word-error", nargs="+", metavar="DTYPE", help="these beside float32, on all prompts")
    add("--language", default="en", choices=prompts.LANGUAGES, help="for --word-error")
    add("--seconds", type=float, default=np.inf, help="--word-error takes only so much speech")
    add("--keep", type=Path, metavar="FOLDER", help="where --word-error keeps its transcripts")
    options = parser.parse_args()
    if not (options.speed or options.command or options.hour or options.word_error):
        parser.error("choose among --speed, --command, --hour and --word-error")
    with tempfile.TemporaryDirectory() as name:
        folder, recordings, groups = Path(name), {}, []
        if options.command:
            recordings["one prompt"] = workload()[0].path
            recordings["long"] = write_joined(folder / "long.wav", workload())
        if options.hour:
            repeated = [x for seed in range(3) for x in prompts.shuffled("en", seed)]
            count = np.searchsorted(np.cumsum([x.seconds + GAP_SECONDS for x in repeated]), 3600)
            recordings["an hour"] = write_joined(folder / "hour.wav", repeated[: count + 1])
        # These come first, since a child's peak memory counts that of its parent at the fork.
        for title, audio in recordings.items():
            for checkout in (None, options.before) if options.before else (None,):
                run_command(title, audio, checkout)
        if options.speed:
            groups.append(speed(folder, options.dtype))
        if options.word_error:
            chosen = prompts.first_seconds(prompts.shuffled(options.language, 0), options.seconds)
            groups.append(word_error(chosen, options.word_error, options.keep or folder))
        return print_figures(groups)


if __name__ == "__main__":
    sys.exit(main())
