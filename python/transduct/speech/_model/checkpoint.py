"""Reads a model of transformers from the hub, a folder, or a folder with a peft adapter."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from transduct._models.registry import all_families

_FAMILIES = {kind: family for family in all_families() for kind in family.speech_classes}


def cause_of(error: Exception) -> str:
    """The first line of a library's message, unless that only introduces the rest."""
    message = str(error).strip() or type(error).__name__
    first_line = message.splitlines()[0].rstrip()
    return message if first_line.endswith(":") else first_line


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    """Hides transformers' progress bars off a terminal, and gives its errors one type and line."""
    bars = transformers.utils.logging
    must_hide = bars.is_progress_bar_enabled() and not sys.stderr.isatty()
    try:
        if must_hide:
            bars.disable_progress_bar()
        with torch.random.fork_rng(devices=[]):
            yield
    except Exception as error:  # The hub, safetensors and tokenizers each have their own types.
        raise ValueError(f"the model {name} can't be loaded: {cause_of(error)}") from error
    finally:
        if must_hide:
            bars.enable_progress_bar()


class Checkpoint:
    """A model's files. The constructor reads the configuration and the processor."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = self._base = os.fspath(name)
        with loading(self.name):
            adapter = Path(self.name, "adapter_config.json")
            if adapter.is_file():
                self._base = json.loads(adapter.read_bytes())["base_model_name_or_path"]
            config = transformers.AutoConfig.from_pretrained(self._base, trust_remote_code=False)
            if config.model_type not in _FAMILIES:
                raise ValueError(f"it is a {config.model_type}, not a {' or '.join(_FAMILIES)}")
            self.config, self.family = config, _FAMILIES[config.model_type]
            has_own = Path(self.name, "tokenizer_config.json").is_file()
            self.processor = transformers.AutoProcessor.from_pretrained(
                self.name if has_own else self._base, trust_remote_code=False
            )

    def network(self, dtype: torch.dtype = torch.float32) -> Any:
        """The plain network on the CPU, in evaluation mode, with any adapter merged into it."""
        network_class = getattr(transformers, self.family.speech_classes[self.config.model_type])
        with loading(self.name):
            network, report = network_class.from_pretrained(
                self._base, dtype=dtype, output_loading_info=True
            )
            if report["missing_keys"]:  # transformers would leave them random.
                raise ValueError(f"its weights lack {min(report['missing_keys'])}")
            if self._base != self.name:
                import peft

                network = peft.PeftModel.from_pretrained(network, self.name).merge_and_unload()
        return network.requires_grad_().eval()


def load_network(name: str | os.PathLike[str]) -> Any:
    """The trainable float32 network of transformers. A ValueError says why it can't be loaded."""
    return Checkpoint(name).network()
