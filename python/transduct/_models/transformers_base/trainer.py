"""Patches the methods of transformers' trainers that assume a language model.

- Gradient accumulation. `Trainer.get_batch_samples` counts padding as labels, so its count can't
  weight a transducer's batches. We count there ourselves, and `training_step` hands the totals to
  the model.
- Evaluation. `Seq2SeqTrainer.prediction_step` feeds the transcript to `generate`, and leaves a
  limit of 20 steps in the model's `generation_config`. We decode with `transduct.Decoder` instead.

The trainers' classes are patched because a model has no reference to its trainer. For a model that
is not fused, each patch only calls the original method.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from transduct._models.recognition import unwrapped

# Of the settings of `generate`, these choose the beam or only bound its work.
_DECODING_SETTINGS = {"num_beams", "max_length", "max_new_tokens", "synced_gpus"}


@dataclass(frozen=True)
class Accumulation:
    """The totals of the forward calls, on all ranks, whose losses are averaged into one update."""

    calls: int
    utterances: int
    labels: int

    def weight(self, reduction: str, label_counts: Tensor) -> Tensor | float:
        """The factor on one call's loss that makes the average the loss of one large batch."""
        if reduction == "mean_volume":
            return label_counts.sum().clamp(min=1) * (self.calls / max(self.labels, 1))
        if reduction == "sum":
            return self.calls
        return len(label_counts) * self.calls / self.utterances


def _is_fused(module: Any) -> bool:
    return hasattr(type(module), "_accumulation")


def _count(trainer: Any, model: Any, batches: list[Any]) -> Accumulation:
    counts = torch.cat([model._count_labels(batch["labels"]) for batch in batches])
    calls = len(batches) * max(trainer.args.n_gpu, 1)  # DataParallel makes one on each GPU.
    totals = torch.tensor([calls, len(counts), int(counts.sum())], device=trainer.args.device)
    if trainer.args.average_tokens_across_devices:
        totals = trainer.accelerator.reduce(totals, "sum")
    return Accumulation(*totals.tolist())


def _get_batch_samples(
    original: Callable[..., Any], trainer: Any, *arguments: Any, **keywords: Any
) -> Any:
    # Trainer reads `accepts_loss_kwargs` once, from the outermost model. So it has missed ours if
    # the model was fused later, or is a submodule.
    if any(map(_is_fused, trainer.model.modules())):
        trainer.model_accepts_loss_kwargs = False
    batches, items = original(trainer, *arguments, **keywords)
    model = unwrapped(trainer.model)
    # Trainer still counts `items` for a user's `compute_loss_func`, which does its own weighting.
    if _is_fused(model) and items is None:
        has_labels = len(batches) > 0 and "labels" in batches[0]
        trainer._transduct_accumulation = _count(trainer, model, batches) if has_labels else None
    return batches, items


def _training_step(
    original: Callable[..., Any], trainer: Any, *arguments: Any, **keywords: Any
) -> Any:
    accumulation = getattr(trainer, "_transduct_accumulation", None)
    if accumulation is None or accumulation.calls == 1:
        return original(trainer, *arguments, **keywords)
    model = unwrapped(trainer.model)
    model._accumulation = accumulation
    try:
        return original(trainer, *arguments, **keywords)
    finally:
        del model._accumulation


def _evaluation_loop(
    original: Callable[..., Any], trainer: Any, *arguments: Any, **keywords: Any
) -> Any:
    """Let the batches of one evaluation share a decoder, which is slow to build.

    A decoder has a copy of the weights, so it must not outlast the evaluation.
    """
    if not _is_fused(unwrapped(trainer.model)):
        return original(trainer, *arguments, **keywords)
    trainer._transduct_decoders = {}  # By beam.
    try:
        return original(trainer, *arguments, **keywords)
    finally:
        vars(trainer).pop("_transduct_decoders", None)


def _prediction_step(
    original: Callable[..., Any],
    trainer: Any,
    model: Any,
    inputs: Any,
    prediction_loss_only: bool,
    ignore_keys: Any = None,
    **settings: Any,
) -> Any:
    fused = unwrapped(trainer.model)
    if not _is_fused(fused) or prediction_loss_only or not trainer.args.predict_with_generate:
        return original(trainer, model, inputs, prediction_loss_only, ignore_keys, **settings)
    batch = dict(trainer._prepare_inputs(inputs))
    settings = settings or getattr(trainer, "_gen_kwargs", {})
    if others := sorted(settings.keys() - _DECODING_SETTINGS):
        raise ValueError(
            f"a fused model is evaluated by transduct.Decoder, which has no {others[0]}"
        )
    beam = settings.get("num_beams") or fused.generation_config.num_beams or 1
    with torch.no_grad(), trainer.accelerator.autocast():
        decoders = getattr(trainer, "_transduct_decoders", {})
        if beam not in decoders:
            decoders[beam] = fused._decoder_of(fused, beam)
        encoder_outputs, tokens = fused._decode_batch(batch, decoders[beam])
        if batch.get("labels") is None:
            return None, tokens, None
        loss = trainer.compute_loss(model, {**batch, "encoder_outputs": encoder_outputs})
    return loss.mean(), tokens, batch["labels"]


def _wrap(module_name: str, class_name: str, wrapper: Callable[..., Any]) -> None:
    """Patch the method that `wrapper` is named after. The wrapper gets the original first."""
    cls = getattr(sys.modules.get(module_name), class_name, None)
    name = wrapper.__name__.removeprefix("_")
    original: Any = getattr(cls, name, None)
    if original is None or hasattr(original, "_serves_fused_models"):
        return

    @functools.wraps(original)
    def method(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    vars(method)["_serves_fused_models"] = True
    setattr(cls, name, method)


def adapt_trainer() -> None:
    """Wrap the methods, once, of those trainers that the program has imported."""
    _wrap("transformers.trainer", "Trainer", _get_batch_samples)
    _wrap("transformers.trainer", "Trainer", _training_step)
    _wrap("transformers.trainer", "Trainer", _evaluation_loop)
    _wrap("transformers.trainer_seq2seq", "Seq2SeqTrainer", _prediction_step)
