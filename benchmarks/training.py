"""The training example under each loss, beside its targets. Six full runs on the real speech."""

import contextlib
import io
import random
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from targets import Figure, print_figures
from torch import Tensor

sys.path += [
    str(Path(__file__).parents[1] / part) for part in ("examples", "tests/python/references")
]
from lattices import utterance_cost
from speech_data import Utterance, make_batches, read_prompts
from speech_decoding import Score, evaluate
from speech_recipe import Recipe
from train import Run, train
from transduct._runtime.machine import describe_machine
from transduct.torch import joint_rnnt_loss

EPOCHS = 25
LEARNED = 35  # The character error, in percent, of a model that counts as trained.
INPUTS = ("encoder", "predictor", "weight", "bias")


def fit(name: str, speech: list[Utterance], recipe: Recipe) -> tuple[Run, Score, Score]:
    """Train, and score the training and the held-out utterances."""
    with contextlib.redirect_stdout(io.StringIO()):
        run = train(speech, recipe, EPOCHS)
    seen, unseen = (evaluate(run.model, u, run.alphabet) for u in (run.training, run.held_out))
    print(
        f"{name}: character error {seen.character_error:.1%}, held out "
        f"{unseen.character_error:.1%}; mean emission time {seen.emission_seconds:.3f} s"
    )
    return run, seen, unseen


def gradient_errors(run: Run, batch: list[Tensor]) -> list[float]:
    """The fused loss's four f32 gradients against fp64 autograd, in relative norm."""
    model, (features, targets, feature_lengths, labels) = run.model, batch
    encoded, frames = model.encode(features, feature_lengths)
    values = encoded, model.predict(targets), model.output.weight, model.output.bias
    single = [value.detach().requires_grad_() for value in values]
    double = [value.detach().double().requires_grad_() for value in values]

    options = {"blank": model.recipe.blank, "activation": "relu", "reduction": "sum"}
    joint_rnnt_loss(*single, targets, frames, labels, **options).backward()
    encoded, predicted, weight, bias = double
    for b, (t, u) in enumerate(zip(frames.tolist(), labels.tolist(), strict=True)):
        logits = (encoded[b, :t, None] + predicted[b, : u + 1]).relu() @ weight.T + bias
        transcript = targets[b, :u].tolist()
        utterance_cost(logits.log_softmax(-1), transcript, model.recipe.blank).backward()
    pairs = zip(single, double, strict=True)
    return [float((ours.grad - exact.grad).norm() / exact.grad.norm()) for ours, exact in pairs]


def precision(run: Run) -> Iterator[Figure]:
    """The worst batch of the training speech, with its own transcripts and with shuffled ones."""
    others = random.Random(0).sample(run.training, len(run.training))
    wrong = [replace(u, text=other.text) for u, other in zip(run.training, others, strict=True)]
    for kind, utterances in (("right", run.training), ("wrong", wrong)):
        errors = [gradient_errors(run, b) for b in make_batches(utterances, run.alphabet, "cpu")]
        for name, worst in zip(INPUTS, torch.tensor(errors).amax(0).tolist(), strict=True):
            yield f"{name} gradient error, {kind} transcripts", worst, "<=", 2e-5


def figures(speech: list[Utterance]) -> Iterator[Figure]:
    run, fused, fused_unseen = fit("fused", speech, Recipe())
    yield "fused character error, %", 100 * fused.character_error, "<=", LEARNED
    yield from precision(run)

    # Runs that round differently diverge as if seeded differently, and 40 utterances are few.
    _, seen, unseen = fit("unfused", speech, Recipe(loss="transduct"))
    for name, a, b, target in (("training", fused, seen, 1), ("held out", fused_unseen, unseen, 5)):
        apart = 100 * abs(a.character_error - b.character_error)
        yield f"fused and unfused apart, {name}, points", apart, "<=", target

    for name, recipe in {
        "TDT": Recipe(durations=(0, 1, 2, 3, 4), sigma=0.05),
        "pruned": Recipe(loss="pruned"),
        "FastEmit": Recipe(fastemit=0.5),
        "delay penalty": Recipe(delay_penalty=0.03),
    }.items():
        _, seen, _ = fit(name, speech, recipe)
        yield f"{name} character error, %", 100 * seen.character_error, "<=", LEARNED
        if recipe.fastemit:
            earlier = 1000 * (fused.emission_seconds - seen.emission_seconds)
            yield f"{name} emits earlier by, ms", earlier, ">=", 30  # Half a frame.


def main() -> int:
    print("{cpu}, {instruction_set}, {threads} threads".format(**describe_machine()))
    return print_figures([figures(read_prompts())])


if __name__ == "__main__":
    raise SystemExit(main())
