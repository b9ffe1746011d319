"""Reads a model of transformers from the hub, a folder, or a folder with a peft adapter."""

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import nn

from transduct._models.registry import all_families
from transduct.speech._model.adapter import attach, merged, restore_added_tokens
from transduct.speech._model.source import Source, base_of
from transduct.speech._model.stored_weights import StoredWeights
from transduct.speech._notices import require
from transduct.speech._processor import Processor

_FAMILIES = {kind: family for family in all_families() for kind in family.speech_classes}


def cause_of(error: Exception) -> str:
    """The first line of a library's message, unless that only introduces the rest."""
    message = str(error).strip() or type(error).__name__
    first_line = message.splitlines()[0].rstrip()
    return message if first_line.endswith(":") else first_line


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    """Wraps the loading of a model, and turns any library's error into a ValueError of one line.

    transformers' progress bars are hidden unless they go to a terminal. The garbage collector
    pauses, since it would spend a third of the time of transformers' lazy imports on objects that
    all stay alive.
    """
    was_collecting = gc.isenabled()
    bars = transformers.utils.logging
    must_hide = bars.is_progress_bar_enabled() and not sys.stderr.isatty()
    try:
        gc.disable()
        if must_hide:
            bars.disable_progress_bar()
        with torch.random.fork_rng(devices=[]):
            yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # The hub, safetensors and tokenizers each have their own types.
        raise ValueError(f"the model {name} can't be loaded: {cause_of(error)}") from error
    finally:
        if was_collecting:
            gc.enable()
        if must_hide:
            bars.enable_progress_bar()


class Checkpoint:
    """A model's files. The constructor reads the configuration and the processor."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        with loading(self.name):
            # `_own` has the files of the named model. `_base` has the weights, and differs only for
            # an adapter that was saved without them.
            self._own = self._base = Source.of(self.name)
            adapter_file = self._own.file("adapter_config.json")
            self._is_adapted = adapter_file is not None
            if adapter_file is not None:
                require("peft")
                if not self._own.weight_files():
                    self._base = base_of(adapter_file)
            self.config = self._base.read(transformers.AutoConfig)
            kind = self.config.model_type
            if kind not in _FAMILIES:
                raise ValueError(f"it is a {kind}, not a {' or '.join(_FAMILIES)}")
            self.family = _FAMILIES[kind]
            has_processor = self._own is self._base or self._own.file("tokenizer_config.json")
            source = self._own if has_processor else self._base
            self.processor = source.processor()
            # Whether an adapter's own tokenizer has more tokens than its base model.
            self._added_tokens = source is not self._base and (
                len(self.processor.tokenizer) > self.config.vocab_size
            )
            if self._added_tokens:
                self.config.vocab_size = len(self.processor.tokenizer)

    def network(self, convert: Callable[[nn.Module], None] | None = None) -> Any:
        """The network in float32 on the CPU, in evaluation mode, with any adapter merged into it.

        Args:
            convert: Changes each block of the encoder in place, before the next one is read. So
                the float32 weights of only one block are in memory at a time.
        """
        network_class = getattr(transformers, self.family.speech_classes[self.config.model_type])
        with loading(self.name), torch.no_grad(), torch.autocast("cpu", enabled=False):
            # In the file's own dtype, transformers only maps the weights, and reads none.
            dtype = "auto" if convert else torch.float32
            network, report = self._base.read(network_class, dtype=dtype, output_loading_info=True)
            if report["missing_keys"]:  # transformers would leave them random.
                raise ValueError(f"its weights lack {min(report['missing_keys'])}")
            # transformers has already applied an adapter that lies in its base's folder, so the
            # files no longer match the weights.
            is_stale = self._is_adapted and self._own is self._base
            files = self._base.weight_files() if convert and not is_stale else []
            weights = StoredWeights(network, files)
            if self._added_tokens:
                base_processor = Processor(self._base.name, revision=self._base.revision)
                restore_added_tokens(network, base_processor, self.processor.tokenizer)
            if self._own is not self._base:
                attach(network, self.name, self._own.revision)
            merged(network.eval(), passed_over=network.encoder.layers)
            blocks = network.encoder.layers
            for index, block in enumerate(blocks):
                weights.read_matrices(block)
                blocks[index] = merged(block)
                if convert is not None:
                    convert(blocks[index])
        network.name_or_path = self.name  # peft records it as the base of a further adapter.
        network.config.dtype = network.config.encoder_config.dtype = torch.float32
        return network.requires_grad_()


def load_network(name: str | os.PathLike[str]) -> Any:
    """The trainable float32 network of transformers. A ValueError says why it can't be loaded."""
    return Checkpoint(name).network()
