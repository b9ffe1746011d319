"""Parakeet and the workload `parakeet8`, loaded once for all the sections of a benchmark."""

from functools import cache
from typing import Any

from transduct._cli.bench import parakeet

_SMOKE_FRAMES, _SMOKE_LABELS = 24, 8


@cache
def model_and_processor(smoke: bool) -> tuple[Any, Any]:
    """In a smoke run the encoder has one layer."""
    model, processor = parakeet.load_model()
    if smoke:
        model.encoder.layers = model.encoder.layers[:1]
    return model, processor


@cache
def encoded_batch(smoke: bool) -> parakeet.EncodedBatch:
    """`parakeet8`, or in a smoke run the start of each of its utterances."""
    batch = parakeet.parakeet8()
    if smoke:
        batch["encoder_out"] = batch["encoder_out"][:, :_SMOKE_FRAMES]
        batch["predictor_out"] = batch["predictor_out"][:, : _SMOKE_LABELS + 1]
        batch["targets"] = batch["targets"][:, :_SMOKE_LABELS]
        batch["logit_lengths"].clamp_(max=_SMOKE_FRAMES)
        batch["target_lengths"].clamp_(max=_SMOKE_LABELS)
    return batch
