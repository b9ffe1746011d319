"""Which of a network's parameters are trained, and how fast."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch

from transduct._models.registry import family_of
from transduct.speech._tuning.utterances import digest_of

_LORA_RANK = 16
# Each part's share of the learning rate. That of the predictor ("decoder") is low, since it soon
# forgets other languages.
_SHARES = {"joint": 1.0, "decoder": 0.2, "lora": 0.3, "all": 0.03}
# The projector learns fastest. Its share grows with the size of its weights, and is 3 in Parakeet.
_PROJECTOR_SHARE_FOR_SIZE, _LARGEST_SHARE = 12.5, 3.0
_HEAD = ("encoder_projector", "decoder", "joint")


def digests_of(network: Any, processor: Any) -> tuple[str, str]:
    """A digest of everything that decides the encoder's output, and a digest of the whole model."""
    digests = hashlib.sha256(), hashlib.sha256()  # Of the encoder's weights, and of the head's.
    for name, tensor in sorted(network.state_dict().items()):
        digests[name.partition(".")[0] in _HEAD].update(tensor.contiguous().numpy().data)
    shape = network.config.encoder_config.to_diff_dict() | {"transformers_version": None}
    features = processor.feature_extractor.to_dict()
    arguments = family_of(network).encoder_arguments(processor, 1)  # Such as the lookahead.
    encoder = digest_of([digests[0].hexdigest(), shape, features, *arguments.items()])
    return encoder, digest_of([encoder, digests[1].hexdigest(), processor.tokenizer.get_vocab()])


def unfreeze(network: Any, train: str) -> Callable[[], object]:
    """Leaves only the chosen part trainable.

    Returns a function that merges LoRA's adapters, if any.
    """
    network.requires_grad_(train == "all")
    for name in _HEAD:
        getattr(network, name).requires_grad_()
    if train == "head":
        return lambda: None
    encoder = network.encoder
    encoder.layerdrop = 0.0  # Without its last layer, a pretrained encoder's output is noise.
    encoder.activation_checkpointing_enable({"use_reentrant": False})
    for module in encoder.modules():
        if getattr(module, "track_running_stats", False):
            # A few padded utterances give bad statistics. `fuse` keeps the running statistics of a
            # frozen batch norm.
            module.requires_grad_(False)
    if train == "all":
        return lambda: None

    import peft

    layers = [name for name, x in encoder.named_modules() if type(x) is torch.nn.Linear]
    settings = peft.LoraConfig(r=_LORA_RANK, lora_alpha=_LORA_RANK, target_modules=layers)
    merge: Callable[[], object] = peft.LoraModel(encoder, settings, "default").merge_and_unload
    return merge


def trained_weights(network: Any) -> dict[str, torch.Tensor]:
    return {name: x for name, x in network.named_parameters() if x.requires_grad}


def centre_projector(network: Any, mean: torch.Tensor) -> Callable[[], object]:
    """Keeps training from changing the projection of the `mean` frame.

    Such a change would shift the frames of all speech towards the training text. The returned
    function makes the projector a plain layer again.
    """
    projector = network.encoder_projector
    with torch.no_grad():
        projector.bias.requires_grad_(False).add_(projector.weight @ mean)
    hook = projector.register_forward_pre_hook(lambda _, inputs: inputs[0] - mean)

    def make_plain() -> None:
        hook.remove()
        with torch.no_grad():
            projector.bias.sub_(projector.weight @ mean)

    return make_plain


def make_optimizer(network: Any, train: str, learning_rate: float) -> torch.optim.Optimizer:
    """AdamW without decay, which would pull pretrained weights towards zero."""
    size = float(network.encoder_projector.weight.detach().square().mean().sqrt())
    shares = _SHARES | {"encoder_projector": min(_PROJECTOR_SHARE_FOR_SIZE * size, _LARGEST_SHARE)}
    parts: dict[str, list[torch.Tensor]] = {}
    for name, weight in trained_weights(network).items():
        part = name.partition(".")[0]
        parts.setdefault(part if part in _HEAD else train, []).append(weight)
    groups = [{"params": x, "lr": shares[part] * learning_rate} for part, x in parts.items()]
    is_fused = network.device.type in ("cpu", "cuda")
    return torch.optim.AdamW(groups, learning_rate, weight_decay=0.0, fused=is_fused)
