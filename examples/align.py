"""Train the example model briefly, print the word times of a recording, and draw its lattice."""

import re
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor

from toy.data import FRAMES_PER_SECOND, MELS, Batch, Utterance, make_batch
from toy.model import BLANK, FRAME_SECONDS, Transducer
from toy.training import Experiment, make_parser
from train import FusedTransducer
from transduct.torch import rnnt_align, rnnt_occupancy

DEFAULT_PROMPT = "conf-onlyperson"


class Alignment(NamedTuple):
    frames: list[int]  # At which the best path emits each character.
    log_probability: float  # Of that path.
    occupancy: Tensor  # [T, U+1]


@torch.no_grad()
def align(model: Transducer, batch: Batch) -> Alignment:
    """The batch has one utterance."""
    encoded, frames = model.encode(batch)
    logits = model.join(encoded[:, :, None], model.predict(batch.targets)[:, None])
    lattice = logits, batch.targets, frames, batch.target_lengths
    label_frames, score = rnnt_align(*lattice, blank=BLANK)
    occupancy = rnnt_occupancy(*lattice, blank=BLANK)
    return Alignment(label_frames[0].tolist(), score.item(), occupancy[0].cpu())


def word_times(text: str, alignment: Alignment) -> list[tuple[str, float, float]]:
    """Each word, from the start of its first character's frame to the end of its last's."""
    frames, seconds = alignment.frames, FRAME_SECONDS
    return [
        (word[0], frames[word.start()] * seconds, (frames[word.end() - 1] + 1) * seconds)
        for word in re.finditer(r"\S+", text)
    ]


def draw(recording: Utterance, alignment: Alignment, path: Path) -> None:
    """The features with the words, above the occupancy with the best path."""
    (length, rows), seconds = alignment.occupancy.shape, FRAME_SECONDS
    figure = Figure(figsize=(10, 8), layout="constrained")
    sound, lattice = figure.subplots(2, sharex=True, height_ratios=(1, 4))
    style = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}

    extent = (0, len(recording.features) / FRAMES_PER_SECOND, 0, MELS)
    sound.imshow(recording.features.T.numpy(), extent=extent, cmap="Greys", **style)
    sound.set(ylabel="mel band")
    sound.set_title(recording.path.name, pad=20, parse_math=False)
    for word, start, end in word_times(recording.text, alignment):
        sound.axvspan(start, end, facecolor="none", edgecolor="tab:red", linewidth=0.8)
        sound.text((start + end) / 2, MELS + 1, word, horizontalalignment="center")

    cells = alignment.occupancy.T.clamp(min=1e-8).numpy()
    extent = (0, length * seconds, -0.5, rows - 0.5)
    image = lattice.imshow(cells, extent=extent, cmap="Blues", norm=LogNorm(1e-8, 1), **style)
    corners = [(frame + 0.5) * seconds for frame in (0, *alignment.frames, length - 1)]
    heights = [*range(rows), rows - 1]
    lattice.step(corners, heights, where="post", color="tab:orange", label="best path")
    lattice.set_yticks(range(1, rows), list(recording.text), fontsize=min(9, 380 / rows))
    lattice.set(xlabel="seconds", ylabel="last character emitted")
    lattice.legend(loc="upper left")
    figure.colorbar(image, ax=lattice, label="occupancy")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = make_parser(__doc__, epochs=10, plot="lattice.png")
    parser.add_argument(
        "--recording",
        metavar="NAME",
        help=f"a prompt (default: {DEFAULT_PROMPT}), or an audio file of the manifest",
    )
    experiment = Experiment(parser)
    flags, speech = experiment.flags, experiment.speech
    name = flags.recording or (str(speech[0].path) if flags.manifest else DEFAULT_PROMPT)
    endings = (f"/{name.lstrip('/')}", f"/{name}.wav")
    recording = next((x for x in speech if str(x.path).endswith(endings)), None)
    if recording is None:
        parser.error(f"--recording {name} is not in the speech, as {speech[0].path.name} is")

    model = FusedTransducer(len(experiment.alphabet)).to(flags.device)
    experiment.fit(model)
    alignment = align(model, make_batch([recording], experiment.alphabet, flags.device))
    print(f"{name}: the best path has log-probability {alignment.log_probability:.2f}")
    for word, start, end in word_times(recording.text, alignment):
        print(f"{start:6.2f} {end:6.2f}  {word}")
    draw(recording, alignment, flags.plot)
    print(f"lattice: {flags.plot}")


if __name__ == "__main__":
    main()
