"""Parakeet's training step after the encoder, fused and as transformers has it.

The step is predictor, joiner and loss, forward and backward, for two utterances of 15 s.
"""

import argparse
import copy
from collections.abc import Iterator
from typing import Any

import torch
from targets import Figure, print_figures
from torch import Tensor
from transformers.models.parakeet.modeling_parakeet import ParakeetEncoderModelOutput

import transduct.torch
from transduct._cli.bench import parakeet
from transduct._cli.bench.joint_contenders import relative_error
from transduct._cli.bench.measure import Contender, Host, measure
from transduct._runtime.machine import describe_machine

PROMPTS = ("demo-abouttotry", "demo-moreinfo")  # The two whose lengths are nearest to 15 s.


def step_of(name: str, model: Any, batch: parakeet.EncodedBatch) -> Contender:
    """The step returns the loss and the gradients, that of the encoder's output first."""
    frames, labels = batch["logit_lengths"], batch["targets"].long()
    encoded = batch["encoder_out"].clone().requires_grad_()
    is_padding = torch.arange(labels.shape[1]) >= batch["target_lengths"][:, None]
    labels = labels.masked_fill(is_padding, model.config.pad_token_id)
    mask = torch.arange(encoded.shape[1]) < frames[:, None]
    inputs = {
        "encoder_outputs": ParakeetEncoderModelOutput(pooler_output=encoded, attention_mask=mask),
        "decoder_input_ids": torch.nn.functional.pad(labels, (1, 0), value=batch["blank"]),
        "labels": labels,
    }
    leaves = [encoded, *model.decoder.parameters(), *model.joint.parameters()]

    def step() -> tuple[Tensor, ...]:
        loss = model(**inputs).loss
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    return Contender(name, step)


def figures(repeats: int) -> Iterator[Figure]:
    parakeet.check_sources()
    model, processor = parakeet.load_model()
    batch = parakeet.encode(model, processor, PROMPTS, processor.tokens)
    del model.encoder
    model.train()
    fused = step_of("fused", transduct.torch.fuse(copy.deepcopy(model)), batch)
    own = step_of("transformers", model, batch)
    loss, *gradients = fused.step()  # This also loads the code and the weights that both use.

    def errors(output: tuple[Tensor, ...]) -> tuple[float, float]:
        return relative_error(loss, output[0]), max(map(relative_error, gradients, output[1:]))

    own.errors = errors
    ours, theirs = measure([fused, own], repeats, Host())
    print(f"frames {batch['logit_lengths'].tolist()}, labels {batch['target_lengths'].tolist()}")
    for result in (ours, theirs):
        spread = f"{min(result.seconds):.3f} to {max(result.seconds):.3f}"
        print(f"{result.name}: {result.median:.3f} s ({spread}), {result.peak_bytes / 1e6:.0f} MB")
    print(f"Of each peak, {sum(x.nbytes for x in gradients) / 1e6:.0f} MB are the gradients.")
    yield "time, transformers / fused", theirs.median / ours.median, ">=", 40
    yield "peak memory, transformers / fused", theirs.peak_bytes / ours.peak_bytes, ">=", 30
    yield "relative difference of the loss", theirs.loss_error, "<=", 1e-4
    yield "relative difference of the worst gradient", theirs.gradient_error, "<=", 1e-4


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    print("{cpu}, {instruction_set}, {threads} threads".format(**describe_machine()))
    return print_figures([figures(arguments.repeats)])


if __name__ == "__main__":
    raise SystemExit(main())
