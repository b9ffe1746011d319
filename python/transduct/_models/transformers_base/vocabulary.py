"""Adds rows for new tokens to a transducer of transformers."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from transduct._models.recognition import is_a, unwrapped
from transduct._models.registry import family_of


def check_growable(model: Any) -> None:
    """Raise TypeError, with the reason, unless `add_rows` can change the model."""
    advice = "add tokens before peft, quantisation, offloading or data parallelism"
    if unwrapped(model) is not model:
        raise TypeError(f"the model is wrapped in a {type(model).__name__}: {advice}")
    if not is_a(model, "transformers.PreTrainedModel"):
        raise TypeError(f"the model must be one of transformers, not a {type(model).__name__}")
    family_of(model)
    embedding, head = getattr(model.decoder, "embedding", None), getattr(model.joint, "head", None)
    for layer, kind in ((embedding, nn.Embedding), (head, nn.Linear)):
        weight = getattr(layer, "weight", None)
        if type(layer) is not kind or type(weight) is not nn.Parameter or weight.is_meta:
            raise TypeError(f"the model's {kind.__name__} layer is not a plain one: {advice}")
    tokens = model.config.vocab_size
    outputs = tokens + len(getattr(model.config, "durations", ()))
    if (len(model.decoder.embedding.weight), len(model.joint.head.weight)) != (tokens, outputs):
        raise TypeError(f"the model's layers do not have the {tokens} tokens that its config has")


def _inserted(old: nn.Parameter, position: int, rows: Tensor) -> nn.Parameter:
    grown = torch.cat([old[:position], rows.to(old.dtype), old[position:]])
    return nn.Parameter(grown, old.requires_grad)


def _base_layer(parent: nn.Module, name: str) -> Any:
    """The layer or, if peft trains a copy of it and so saves that anyway, the original."""
    layer = getattr(parent, name)
    return getattr(layer, "original_module", layer)


@torch.no_grad()
def add_rows(
    model: Any, embedded_as: Sequence[int], scored_as: Sequence[int], handicaps: Sequence[float]
) -> None:
    """Add tokens after the old ones, so that only the durations' outputs move.

    New token i copies the embedding of the old token `embedded_as[i]`, and the output row of
    `scored_as[i]` with its bias lowered by `handicaps[i]` nats.
    """
    embedding, head = model.decoder.embedding, model.joint.head
    old, added = model.config.vocab_size, len(handicaps)
    bias = head.bias[list(scored_as)] - head.bias.new_tensor(handicaps)
    embedding.weight, head.weight, head.bias = (
        _inserted(embedding.weight, old, embedding.weight[list(embedded_as)]),
        _inserted(head.weight, old, head.weight[list(scored_as)]),
        _inserted(head.bias, old, bias),
    )
    embedding.num_embeddings = model.config.vocab_size = model.joint.vocab_size = old + added
    head.out_features = len(head.weight)
    # peft saves the layers that have grown with an adapter, and asks for them by these methods.
    model.get_input_embeddings = functools.partial(_base_layer, model.decoder, "embedding")
    model.get_output_embeddings = functools.partial(_base_layer, model.joint, "head")
    settings = model.generation_config
    if settings.suppress_tokens:
        # Under TDT the list holds the durations' outputs, which have moved.
        settings.suppress_tokens = [x + added * (x >= old) for x in settings.suppress_tokens]
