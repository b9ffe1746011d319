"""Train a small character transducer on real speech.

Needs: pip install torch soundfile matplotlib
"""

import argparse
import contextlib
import random
import time
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

from speech_data import Utterance, make_batches, read_manifest, read_prompts
from speech_decoding import evaluate
from speech_loss import Objective
from speech_model import Transducer
from speech_recipe import Recipe, add_recipe_flags, read_recipe
from speech_sharding import gathered, process_group, rank, ranks, shard, sum_over_ranks

MOST_HELD_OUT = 40


class Run(NamedTuple):
    model: Transducer
    alphabet: str
    training: list[Utterance]
    held_out: list[Utterance]
    losses: list[float]  # Per character, one for each step.
    steps_per_epoch: int


class Stack(NamedTuple):
    """What wraps the model and its loss. None of it changes what is learned."""

    fsdp: bool = False
    checkpoint: bool = False
    compiler: str | None = None  # A back end of torch.compile.


UNWRAPPED = Stack()


def penalty_share(step: int, steps: int, ramp: int | None) -> float:
    """A model that can't align yet answers a delay penalty by guessing all the text at once."""
    return min(step / ramp, 1.0) if ramp else float(step > steps // 3)


def train(
    utterances: list[Utterance],
    recipe: Recipe,
    epochs: int,
    steps: int | None = None,
    seed: int = 0,
    device: str = "cpu",
    stack: Stack = UNWRAPPED,
    delay_ramp: int | None = None,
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
    objective = Objective(model, stack.checkpoint)
    if stack.fsdp:
        shard(objective, device)
    if stack.compiler:
        objective.compile(backend=stack.compiler, dynamic=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    order = [batch for _ in range(epochs) for batch in rng.sample(batches, len(batches))]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, len(order) + 1, pct_start=0.15)
    losses: list[float] = []
    for step, batch in enumerate(order[:steps], 1):
        share = penalty_share(step, len(order), delay_ramp)
        objective.set_delay_penalty(share * recipe.delay_penalty)
        costs = objective(*(tensor[rank() :: ranks()].contiguous() for tensor in batch))
        no_path = costs.isinf()
        if step <= len(batches) and (left_out := sum_over_ranks(no_path.sum())):
            print(f"left out: {left_out} of a batch, whose text can't fit their frames")
        *_, target_lengths = batch
        loss = costs.masked_fill(no_path, 0).sum() / target_lengths.sum().clamp(min=1)
        optimizer.zero_grad()
        (loss * ranks()).backward()  # FSDP takes the mean of the ranks' gradients.
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(sum_over_ranks(loss))
        if steps:
            print(f"step {step}  loss {losses[-1]:.6f}", flush=True)
        elif step % len(batches) == 0:
            mean, elapsed = sum(losses[-len(batches) :]) / len(batches), time.monotonic() - start
            epoch = f"{step // len(batches)}/{epochs}"
            print(f"epoch {epoch}  loss {mean:.3f}  {elapsed:.0f} s", flush=True)
    if stack.fsdp:
        model = gathered(model, len(alphabet))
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


def add_stack_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what wraps the loss").add_argument
    add("--fsdp", action="store_true", help="shard the model among torchrun's processes")
    add("--checkpoint", action="store_true", help="compute the activations again in backward")
    add("--compile", nargs="?", const="inductor", metavar="BACKEND", help="use torch.compile")


def read_stack(flags: argparse.Namespace) -> Stack:
    if flags.fsdp != torch.distributed.is_torchelastic_launched():
        raise ValueError(
            "--fsdp and torchrun go together: torchrun --nproc-per-node 2 train.py --fsdp"
        )
    if flags.fsdp and (
        flags.device not in ("cpu", "cuda") or vars(flags).get("loss") == "torchaudio"
    ):
        raise ValueError("--fsdp takes --device cpu or cuda, and not --loss torchaudio")
    return Stack(flags.fsdp, flags.checkpoint, flags.compile)


def main() -> None:
    start = time.monotonic()
    parser = training_parser(__doc__, epochs=25, plot="loss.png")
    parser.add_argument("--steps", type=int, help="stop after this many steps, printing each")
    parser.add_argument(
        "--delay-ramp", type=int, metavar="STEPS", help="raise the delay penalty over so many steps"
    )
    add_recipe_flags(parser)
    add_stack_flags(parser)
    flags = parser.parse_args()
    try:
        if flags.delay_ramp is not None and (flags.delay_ramp < 1 or "delay_penalty" not in flags):
            raise ValueError("--delay-ramp must be positive, and needs --delay-penalty")
        recipe, stack, utterances = read_recipe(flags), read_stack(flags), read_speech(flags)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    with process_group(flags.device) if stack.fsdp else contextlib.nullcontext():
        run = train(
            utterances,
            recipe,
            flags.epochs,
            flags.steps,
            flags.seed,
            flags.device,
            stack,
            flags.delay_ramp,
        )
        if rank() > 0:
            return
    save_curve(run, flags.plot)
    for name, part in (("training", run.training), ("held-out", run.held_out)):
        score = evaluate(run.model, part, run.alphabet)
        print(f"{name} character error: {score.character_error:.1%}")
        print(f"  mean emission time: {score.emission_seconds:.3f} s")
        print(f"  said:  {part[0].text}\n  heard: {score.heard[0]}")
    print(f"{time.monotonic() - start:.0f} s in all")


if __name__ == "__main__":
    main()
