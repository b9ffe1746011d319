"""The public call, and the checks that need no model."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from transduct.speech._audio.folders import list_recordings
from transduct.speech._manifest import read_manifest
from transduct.speech._notices import require
from transduct.speech._recognizer import DEFAULT_MODEL
from transduct.speech._tuning.folder import OutputFolder
from transduct.speech._tuning.result import Tuning
from transduct.speech._tuning.settings import LEARNING_RATE, Settings
from transduct.speech._tuning.utterances import usable_lines

Name = str | os.PathLike[str]


def _recordings(names: Iterable[Name]) -> list[str]:
    found: list[Path] = []
    for path in (Path(name).expanduser() for name in names):
        if not (path.is_file() or path.is_dir()):
            raise ValueError(f"there is no recording or folder {path} to keep")
        found += list_recordings(path) if path.is_dir() else [path]
    return [str(path) for path in found]


def finetune(
    manifest: Name,
    output: Name,
    *,
    model: Name = DEFAULT_MODEL,
    train: str = "head",
    dev: Name | None = None,
    keep: Name | Iterable[Name] | None = None,
    resume: bool = False,
    epochs: float | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float = LEARNING_RATE,
    seed: int = 0,
    device: str = "auto",
    dtype: str = "auto",
    cache: Name | None = None,
    log: Callable[[str], object] | None = None,
) -> Tuning:
    """Train a pretrained model on a manifest, and save the step that is best on held-out lines.

    Lines that are left out and tokens that are added get a warning. So does a run in which no step
    beats the starting model, which is then the one saved, and one with too few held-out words to
    tell. Under torchrun, every rank calls this.

    Args:
        manifest: JSON lines with `audio_filepath` and `text`. Lines with a `problem` are left out.
        output: A new or empty folder. It gets a model for plain transformers, and a plot.
        model: A name on the model hub, a folder, or a folder with a peft adapter.
        train: "head" is the projection of the frames, the predictor and the joint.
            "lora" adds adapters to the encoder, and "all" trains the encoder's own weights too.
        dev: A manifest that chooses the best step. Without one, a tenth of the lines is held out.
        keep: Recordings, or folders of them, with speech that the model should stay good at.
        resume: Go on from the last checkpoint in `output`, if there is one.
        epochs: Passes over the lines. By default there are four, and at least 200 steps.
        steps: In place of `epochs`.
        batch_size: The lines in a step, on all ranks together. By default it grows from 8 to 128.
        learning_rate: The output layer's peak rate. Those of the other parts follow from it.
        seed: Chooses the held-out lines and the batches.
        device: Where the model is trained. "auto" takes an accelerator if there is one.
        dtype: The one that the encoder computes in. Weights are trained and saved in float32.
        cache: A folder in which the encoded speech stays, for later runs to use.
        log: Is called with each line of progress, such as the word error at each evaluation.

    Returns:
        The word errors and losses of the run, and the step that was saved.
    """
    settings = Settings(train, epochs, steps, batch_size, learning_rate, seed)
    require("torch", "transformers", "accelerate", "jiwer", "scipy", "tqdm", "matplotlib")
    if train == "lora":
        require("peft")
    if train != "head" and dtype not in ("auto", "float32", "bfloat16"):
        raise ValueError(f"an encoder is trained in float32 or bfloat16, not in {dtype}")
    folder = OutputFolder(output)
    folder.check(resume)
    folder.check_same(vars(settings))
    lines, problems = usable_lines(read_manifest(manifest))
    dev_lines, dev_problems = (None, []) if dev is None else usable_lines(read_manifest(dev))
    recordings = _recordings([keep] if isinstance(keep, str | os.PathLike) else keep or [])
    cache = folder.work / "cache" if cache is None else Path(cache).expanduser()
    # The default cache lies in the run's subfolder, and is removed with it.
    if cache.resolve().is_relative_to(folder.path.resolve()) and cache.parent != folder.work:
        raise ValueError(f"the cache {cache} must lie outside the output folder")

    from transduct.speech._tuning.run import Request, run

    problems += dev_problems
    request = Request(lines, dev_lines, recordings, problems, model, settings, folder, cache)
    return run(request, device, dtype, log)
