"""Finds a model's files in a folder or on the hub, with few requests."""

import contextlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers.utils import hub

_PROCESSOR_FILES = ("processor_config.json", "tokenizer.json", "tokenizer_config.json")


class Source(NamedTuple):
    """A folder, or one commit of a model on the hub. A commit's cached files need no request."""

    name: str
    revision: str | None

    @classmethod
    def of(cls, name: str, revision: str | None = None) -> "Source":
        return cls(name, hub.resolve_revision(name, revision))

    def read(self, auto_class: Any, **options: Any) -> Any:
        return auto_class.from_pretrained(
            self.name, revision=self.revision, trust_remote_code=False, **options
        )

    def file(self, name: str) -> Path | None:
        """The local path of one of the model's files, or None.

        If the model is missing, `read` says why.
        """
        with contextlib.suppress(OSError):
            found = hub.cached_file(self.name, name, revision=self.revision)
            return Path(found) if found else None
        return None

    def processor(self) -> Any:
        """Reads the processor from the cached folder.

        Given a name, transformers would ask the hub for a dozen optional files.
        """
        paths = [self.file(name) for name in _PROCESSOR_FILES]
        folder = paths[0].parent if paths[0] and all(paths) else None
        return (Source(str(folder), None) if folder else self).read(transformers.AutoProcessor)

    def weight_files(self) -> list[Path]:
        """The model's safetensors files."""
        if whole := self.file("model.safetensors"):
            return [whole]
        index = self.file("model.safetensors.index.json")
        names = set(json.loads(index.read_bytes())["weight_map"].values()) if index else ()
        return [path for name in sorted(names) if (path := self.file(name))]


def base_of(adapter_file: Path) -> Source:
    """The model that a peft adapter was trained on."""
    settings = json.loads(adapter_file.read_bytes())
    if not settings.get("base_model_name_or_path"):
        raise ValueError(f"its {adapter_file.name} names no base_model_name_or_path")
    name = settings["base_model_name_or_path"]
    base = Source.of(name, settings.get("revision"))
    if base.file("config.json") is None:
        raise ValueError(f"it is an adapter, and its base model {name} can't be found")
    return base
