"""Applies a peft adapter to its base model, and merges it into the weights."""

from typing import Any

from torch import nn

from transduct.speech._new_tokens import add_tokens
from transduct.speech._processor import Processor


def restore_added_tokens(network: Any, base_processor: Processor, tokenizer: Any) -> None:
    """Gives the base model and its processor the further tokens of the adapter's `tokenizer`.

    `add_tokens` makes the same new rows as it did before the adapter was trained, so the adapter
    need not hold them.
    """
    added = list(range(len(base_processor.tokenizer), len(tokenizer)))
    add_tokens(network, base_processor, tokenizer.convert_ids_to_tokens(added))
    if base_processor.tokenizer.get_vocab() != tokenizer.get_vocab():
        raise ValueError("its tokenizer is not that of its base model with tokens added")


def attach(network: Any, name: str, revision: str | None) -> None:
    """Applies the adapter to `network` in place. Modules that it saved whole replace the base's."""
    import peft

    try:
        peft.PeftModel.from_pretrained(
            network, name, revision=revision, torch_device="cpu", strict_adapter_check="error"
        )
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise ValueError(
            "the adapter's weights have other sizes than its base model's. If tokens were added, "
            "save the processor in the adapter's folder"
        ) from error
    vars(network).pop("peft_config", None)  # Once merged, the network must look like a plain one.


def merged(module: Any, passed_over: nn.Module | None = None) -> nn.Module:
    """The module with its adapters merged, except in the submodule `passed_over`.

    peft itself can only merge a whole model at once. The loader passes over the encoder's blocks,
    and merges each when it reads that block's weights.
    """
    # Some of peft's wrappers, such as those of modules that were saved whole, unwrap themselves.
    if hasattr(module, "unload_and_optionally_merge_module"):
        module = module.unload_and_optionally_merge_module(
            merge=True, safe_merge=False, adapter_names=None
        )
    elif hasattr(module, "base_layer"):
        module.merge()
        module = module.get_base_layer()
    for name, child in list(module.named_children()):
        if child is not passed_over:
            setattr(module, name, merged(child, passed_over))
    plain: nn.Module = module
    return plain
