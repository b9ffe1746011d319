"""Keeps an encoder's `layerdrop` from ruining a pretrained model.

transformers' configurations drop each layer at one training step in ten. Parakeet hardly misses any
other layer, but without the last one its output is noise.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


class _LayersWithLastKept(list[Any]):
    """The encoder reads `layerdrop` anew for each layer, so it is switched off before the last."""

    def __init__(self, encoder: Any) -> None:
        super().__init__(encoder.layers)
        self._encoder = encoder

    def __iter__(self) -> Iterator[Any]:
        yield from self[:-1]
        self._encoder.layerdrop = 0.0
        # With `layerdrop` off, the encoder draws no random number for this layer. Drawing it here
        # keeps dropout's masks the same as in the model that is not fused.
        torch.rand([])
        yield self[-1]


@contextlib.contextmanager
def safe_layerdrop(encoder: Any) -> Iterator[None]:
    """The last layer always runs. So do all of a frozen encoder, which can't learn to lack one."""
    layerdrop = getattr(encoder, "layerdrop", 0)
    if not (layerdrop and encoder.training and len(encoder.layers)):
        yield
        return
    try:
        # A replica of DataParallel lists no parameters, and must not count as frozen.
        if {x.requires_grad for x in encoder.parameters()} == {False}:
            encoder.layerdrop = 0.0
        else:
            vars(encoder)["layers"] = _LayersWithLastKept(encoder)  # It hides the submodule.
        yield
    finally:
        encoder.layerdrop = layerdrop
        vars(encoder).pop("layers", None)
