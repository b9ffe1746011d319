"""Train a small character transducer on real speech.

Needs: pip install torch soundfile matplotlib
"""

import argparse
import random
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

from speech_data import Utterance, make_batches, read_manifest, read_prompts
from speech_decoding import evaluate
from speech_loss import batch_costs
from speech_model import Transducer
from speech_recipe import Recipe, add_recipe_flags, read_recipe

MOST_HELD_OUT = 40


class Run(NamedTuple):
    model: Transducer
    alphabet: str
    training: list[Utterance]
    held_out: list[Utterance]
    losses: list[float]  # Per character, one for each step.
    steps_per_epoch: int


def train(
    utterances: list[Utterance],
    recipe: Recipe,
    epochs: int,
    steps: int | None = None,
    seed: int = 0,
    device: str = "cpu",
) -> Run:
    """Hold some utterances out and fit a new model to the rest, printing the progress."""
    start, rng = time.monotonic(), random.Random(seed)
    torch.manual_seed(seed)
    utterances = list(utterances)
    rng.shuffle(utterances)
    split = max(1, min(MOST_HELD_OUT, len(utterances) // 10))  # A tenth.
    held_out, training = utterances[:split], utterances[split:]
    characters = sorted({c for utterance in utterances for c in utterance.text})
    alphabet = "\0" * (recipe.blank + 1) + "".join(characters)
    print(f"{len(training)} utterances, {len(held_out)} held out, {len(alphabet)} symbols")

    batches = make_batches(training, alphabet, device)
    model = Transducer(len(alphabet), recipe).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    order = [batch for _ in range(epochs) for batch in rng.sample(batches, len(batches))]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, len(order) + 1, pct_start=0.15)
    losses: list[float] = []
    for step, batch in enumerate(order[:steps], 1):
        # A model that can't align yet answers a delay penalty by guessing all the text at once.
        model.recipe = recipe if step > len(order) // 3 else replace(recipe, delay_penalty=0.0)
        costs = batch_costs(model, batch)
        no_path = costs.isinf()
        if step <= len(batches) and no_path.any():
            print(f"left out: {no_path.sum()} of a batch, whose text can't fit their frames")
        *_, target_lengths = batch
        loss = costs.masked_fill(no_path, 0).sum() / target_lengths.sum().clamp(min=1)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if steps:
            print(f"step {step}  loss {losses[-1]:.6f}", flush=True)
        elif step % len(batches) == 0:
            mean, elapsed = sum(losses[-len(batches) :]) / len(batches), time.monotonic() - start
            epoch = f"{step // len(batches)}/{epochs}"
            print(f"epoch {epoch}  loss {mean:.3f}  {elapsed:.0f} s", flush=True)
    return Run(model, alphabet, training, held_out, losses, len(batches))


def save_curve(run: Run, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    epochs = [step / run.steps_per_epoch for step in range(1, len(run.losses) + 1)]
    axes.plot(epochs, run.losses, linewidth=0.6)
    axes.set(xlabel="epoch", ylabel="loss per character (nats)", title="Training loss")
    if all(loss > 0 for loss in run.losses):  # A delay penalty can take it below zero.
        axes.set_yscale("log")
    figure.savefig(path)
    print(f"loss curve: {path}")


def training_parser(description: str, epochs: int, plot: str) -> argparse.ArgumentParser:
    """The flags of every script that trains this model, with its defaults."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--manifest", type=Path, help="JSON lines with audio_filepath and text")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path(plot))
    return parser


def read_speech(arguments: argparse.Namespace) -> list[Utterance]:
    """Check the flags of `training_parser`, and read the speech that they name."""
    if arguments.epochs < 1 or not arguments.plot.parent.is_dir():
        raise ValueError("--epochs must be positive, and --plot in a folder that exists")
    utterances = read_manifest(arguments.manifest) if arguments.manifest else read_prompts()
    if len(utterances) < 2:
        raise ValueError("at least two utterances are needed: one is held out")
    return utterances


def main() -> None:
    start = time.monotonic()
    parser = training_parser(__doc__, epochs=25, plot="loss.png")
    parser.add_argument("--steps", type=int, help="stop after this many steps, printing each")
    add_recipe_flags(parser)
    flags = parser.parse_args()
    try:
        recipe, utterances = read_recipe(flags), read_speech(flags)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    run = train(utterances, recipe, flags.epochs, flags.steps, flags.seed, flags.device)
    save_curve(run, flags.plot)
    for name, part in (("training", run.training), ("held-out", run.held_out)):
        score = evaluate(run.model, part, run.alphabet)
        print(f"{name} character error: {score.character_error:.1%}")
        print(f"  mean emission time: {score.emission_seconds:.3f} s")
        print(f"  said:  {part[0].text}\n  heard: {score.heard[0]}")
    print(f"{time.monotonic() - start:.0f} s in all")


if __name__ == "__main__":
    main()
