"""Reads each utterance before training, and caches the frozen encoder's output on disk."""

import copy
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from transduct._runtime.whole_files import write_whole
from transduct.speech._audio import Samples, open_recording
from transduct.speech._model import SpeechModel
from transduct.speech._notices import describe
from transduct.speech._tuning.utterances import Utterance, digest_of

LONGEST_SECONDS = 60  # The memory of a step grows with the square of a line's length.


def read_usable(line: Utterance, model: SpeechModel) -> Samples | str:
    """The line's samples, or why they can't be used."""
    try:
        recording = open_recording(line.audio, None, line.offset, line.duration)
        if recording.damage:
            return f"{line.audio}: {recording.damage[0]}"
        if recording.duration > LONGEST_SECONDS:
            return f"it is longer than {LONGEST_SECONDS} s: cut it with `transduct segment`"
        if recording.duration < (frame := model.frame_samples / model.rate):
            return f"it has less than {frame:g} s of audio"
        return np.concatenate([*recording.blocks(model.rate)])
    except (ValueError, OSError) as error:
        return describe(error, line.audio)


class FrameCache:
    """The encoder's output before its projection, in one file for each utterance.

    A file's name is a digest of the encoder, its dtype and the audio, so no file is ever out of
    date. Files are written whole, so ranks and runs can share a folder.
    """

    def __init__(self, folder: Path, model: SpeechModel, encoder_digest: str) -> None:
        self._folder, self._unloaded = folder, model
        self._encoder = encoder_digest, model.dtype
        self._dtype = torch.float32 if model.dtype == "float32" else torch.bfloat16
        # A copy of the model that loads the weights, so that they can be freed after `fill`.
        self._loaded: SpeechModel | None = None

    def _path(self, line: Utterance) -> Path:
        name = digest_of([self._encoder, line.audio_key])
        return self._folder / name[:2] / f"{name}.safetensors"

    def check_space(self, lines: Sequence[Utterance]) -> None:
        """Raises OSError now if the disk is too small.

        Only lines that give their duration count.
        """
        model = self._unloaded
        new = {x.audio_key: x.duration or 0 for x in lines if not self._path(x).exists()}
        seconds = sum(x for x in new.values() if x <= LONGEST_SECONDS)
        frame_bytes = model.config.encoder_config.hidden_size * self._dtype.itemsize
        needed = seconds * model.rate / model.frame_samples * frame_bytes
        self._folder.mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(self._folder).free):
            raise OSError(
                f"the encoded speech needs {needed / 1e9:.1f} GB, but {self._folder} has "
                f"{free / 1e9:.1f} GB free: name a folder on a larger disk with --cache"
            )

    def _stored_seconds(self, line: Utterance) -> float | None:
        """The length of the line's audio, or None if its file is missing or damaged."""
        try:
            with safetensors.safe_open(self._path(line), "pt") as file:
                return float(file.metadata()["seconds"])
        except (FileNotFoundError, safetensors.SafetensorError):
            return None

    def fill(self, lines: Sequence[Utterance]) -> list[float | str]:
        """Encodes the lines that are not stored.

        Returns each line's seconds, or why it is unusable.
        """
        model, distinct = self._unloaded, {x.audio_key: x for x in lines}
        outcomes: dict[object, float | str] = {}
        new: list[tuple[Utterance, Samples]] = []
        for audio_key, line in distinct.items():
            if (seconds := self._stored_seconds(line)) is not None:
                outcomes[audio_key] = seconds
            elif isinstance(samples := read_usable(line, model), str):
                outcomes[audio_key] = samples
            else:
                outcomes[audio_key] = len(samples) / model.rate
                new.append((line, samples))
        if new and self._loaded is None:
            self._loaded = copy.copy(model)
            # The projector is trained, so the cache holds its input.
            self._loaded.network.encoder_projector = torch.nn.Identity()
        encoded = self._loaded.encode([x for _, x in new]) if self._loaded and new else []
        for (line, _), frames in zip(new, encoded, strict=True):
            tensors = {"frames": torch.from_numpy(frames).to(self._dtype).contiguous()}
            content = safetensors.torch.save(tensors, {"seconds": repr(outcomes[line.audio_key])})
            write_whole(self._path(line), content, makes_folder=True)
        return [outcomes[x.audio_key] for x in lines]

    def release_encoder(self) -> None:
        """Frees the memory of the encoder that `fill` loaded."""
        self._loaded = None

    def frames(self, line: Utterance) -> torch.Tensor:
        """The `[T, width]` frames of a line that was given to `fill`."""
        return safetensors.torch.load(self._path(line).read_bytes())["frames"]
