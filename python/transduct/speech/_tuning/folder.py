"""The output folder, which a kill at any moment leaves in a state that a run can go on from.

Until the run ends, all that it writes is in one subfolder. There, progress.json is replaced after
each checkpoint is complete, so it names only whole checkpoints. The model is saved in that
subfolder too, and then moved out, with config.json last: the output folder loads only when it is
whole.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from transduct._runtime.whole_files import naming_write_errors, write_whole

REPORT, PLOT = "finetune.json", "finetune.png"
_WORK = "finetune-in-progress"


def as_json(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record, indent=1, ensure_ascii=False).encode(errors="backslashreplace")


def _flush(folder: Path) -> None:
    """Syncs the folder's files to the disk, so that they outlast a loss of power."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


class OutputFolder:
    """The folder of one run.

    The run's record is a dict with its `identity` (settings and digests of the inputs), its
    `result` so far, and whatever else resuming needs.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path):
            raise ValueError("the output folder's name is empty")
        self.path = Path(path).expanduser()
        self.work = self.path / _WORK
        self._progress = self.work / "progress.json"
        self._saved = self.work / "model"

    def checkpoint(self, step: int) -> Path:
        """The folder in which Trainer saves the checkpoint of `step`."""
        return self.work / f"checkpoint-{step}"

    @property
    def is_trained(self) -> bool:
        """Whether a run has saved its model, though perhaps not yet moved all of it into place."""
        return (self._saved / REPORT).is_file() or (self.path / REPORT).is_file()

    def record(self) -> dict[str, Any] | None:
        """The record of the run in this folder, or None if no run has reached a checkpoint."""
        for path in (self._saved / REPORT, self.path / REPORT, self._progress):
            if path.is_file():
                with contextlib.suppress(ValueError):
                    found = json.loads(path.read_bytes())
                    if isinstance(found, dict) and {"identity", "result"} <= found.keys():
                        return found
                raise ValueError(f"{path} is damaged, or was not written by finetune")
        return None

    def check(self, resume: bool) -> None:
        """Raises a ValueError unless a run may write here."""
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise ValueError(f"the output {self.path} is not a folder")
        if self.record() is None:
            names = sorted(x.name for x in self.path.glob("*") if x != self.work)
            if names:
                raise ValueError(
                    f"the output folder {self.path} is not empty: it holds {names[0]}. "
                    "Name a new or empty folder"
                )
        elif not resume and self.is_trained and not self.work.exists():
            raise ValueError(
                f"the output folder {self.path} is not empty: it holds a tuned model. "
                "Name a new or empty folder"
            )
        elif not resume:
            raise ValueError(
                f"the output folder {self.path} holds an unfinished run: "
                "add --resume to go on with it, or name another folder"
            )

    def check_same(self, identity: Mapping[str, Any]) -> None:
        """Raises a ValueError if the folder's run differs in any of these settings or digests."""
        earlier = (self.record() or {}).get("identity", {})
        for name, value in identity.items():
            if earlier.get(name, value) == value:
                continue
            was, given = ("the default" if x is None else x for x in (earlier[name], value))
            change = f"its {name} was {was}, not {given}"
            if name.startswith("digest of "):
                change = f"{name.removeprefix('digest of ')} is not the same"
            raise ValueError(
                f"the run in {self.path} can't be resumed with other data or settings: {change}"
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. A run that fails before it stores anything leaves nothing."""
        import filelock

        lock, is_new = filelock.FileLock(self.work / "lock"), not self.path.exists()
        with naming_write_errors(self.path):
            self.work.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(f"another run is writing to {self.path}") from None
        try:
            yield
        finally:
            lock.release()
            if self.path.joinpath("config.json").exists() and self._is_moved():
                shutil.rmtree(self.work)
            elif not any(x.is_file() and x.name != "lock" for x in self.work.rglob("*")):
                shutil.rmtree(self.work)
                if is_new:
                    with contextlib.suppress(OSError):
                        self.path.rmdir()

    def _is_moved(self) -> bool:
        return (self.path / REPORT).is_file() and not any(self._saved.glob("*"))

    def commit(self, record: Mapping[str, Any], step: int, best_step: int) -> None:
        """Makes the checkpoint of `step` the one to resume from, and keeps only it and the best."""
        _flush(self.checkpoint(step))
        write_whole(self._progress, as_json(record))
        for path in self.work.glob("checkpoint-*"):
            if path not in (self.checkpoint(step), self.checkpoint(best_step)):
                shutil.rmtree(path)

    def save(self, write: Callable[[Path], None]) -> None:
        """Stores the model and its report, which `write` puts into the folder that it gets."""
        draft = self.work / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        with naming_write_errors(self.path):
            draft.mkdir()
            write(draft)
            for path in draft.glob("*.safetensors"):  # Otherwise only their owner may read them.
                shutil.copymode(draft / REPORT, path)
            _flush(draft)
            draft.rename(self._saved)

    def move_into_place(self) -> None:
        """Moves what is left of the saved model's files into the output folder."""
        paths = sorted(self._saved.glob("*"), key=lambda x: x.name == "config.json")
        for target in (self.path / x.name for x in paths):
            if os.path.lexists(target):
                raise ValueError(f"{target} is in the way of the model: move it, and use --resume")
        for path in paths:
            path.rename(self.path / path.name)
