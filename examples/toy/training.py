"""The flags, the training loop and the report of the training examples."""

import argparse
import random
from collections.abc import Callable
from pathlib import Path

import jiwer
import torch
from matplotlib.figure import Figure
from torch import Tensor

from toy.data import Batch, group_by_length, make_batch, read_speech
from toy.model import Transducer

MOST_HELD_OUT = 40
LEARNING_RATE = 3e-3


def make_parser(
    description: str, epochs: int = 25, plot: str = "loss.png"
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--manifest", type=Path, help="JSON lines with audio_filepath and text")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--steps", type=int, help="stop after this many steps, printing each")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path(plot))
    return parser


class Experiment:
    """Parses the flags, reads the speech, holds a tenth of it out, and seeds PyTorch."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self.flags = flags = parser.parse_args()
        if flags.epochs < 1 or not flags.plot.parent.is_dir():
            parser.error("--epochs must be positive, and --plot in a folder that exists")
        try:
            self.speech = read_speech(flags.manifest)
        except (ValueError, OSError) as error:
            parser.error(str(error))
        if len(self.speech) < 2:
            parser.error("at least two utterances are needed, since one is held out")
        self.random = random.Random(flags.seed)
        torch.manual_seed(flags.seed)
        shuffled = self.random.sample(self.speech, len(self.speech))
        split = max(1, min(MOST_HELD_OUT, len(shuffled) // 10))
        self.held_out, self.training = shuffled[:split], shuffled[split:]
        # The first symbol is the blank.
        self.alphabet = "\0" + "".join(sorted({c for x in self.speech for c in x.text}))
        self.losses: list[float] = []  # Per character, one for each step.

    def fit(self, model: Transducer, summed_loss: Callable[[Batch], Tensor] | None = None) -> None:
        """Trains the model. A batch's loss is `summed_loss(batch)`, or else `model(batch)`."""
        flags, groups = self.flags, group_by_length(self.training)
        batches = [make_batch(group, self.alphabet, flags.device) for group in groups]
        order = [x for _ in range(flags.epochs) for x in self.random.sample(batches, len(batches))]
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, LEARNING_RATE, len(order) + 1, pct_start=0.15
        )
        for step, batch in enumerate(order[: flags.steps], 1):
            loss = (summed_loss or model)(batch) / batch.target_lengths.sum().clamp(min=1)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            self.losses.append(loss.item())
            if flags.steps:
                print(f"step {step}  loss {self.losses[-1]:.6f}", flush=True)
            elif step % len(batches) == 0:
                mean = sum(self.losses[-len(batches) :]) / len(batches)
                print(f"epoch {step // len(batches)}/{flags.epochs}  loss {mean:.3f}", flush=True)

    @torch.no_grad()
    def report(self, model: Transducer) -> None:
        """Prints the character error of greedy decoding, and draws the loss curve."""
        decoder = model.decoder()
        for name, utterances in (("training", self.training), ("held-out", self.held_out)):
            said, heard = [], []
            for group in group_by_length(utterances):
                encoded, frames = model.encode(make_batch(group, self.alphabet, self.flags.device))
                said += [x.text for x in group]
                for (best,) in decoder.decode(encoded, frames):
                    heard.append("".join(self.alphabet[token] for token in best.tokens))
            print(f"{name} character error: {jiwer.cer(said, heard):.1%}")
            print(f"  said:  {said[-1]}\n  heard: {heard[-1]}")
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.semilogy(range(1, len(self.losses) + 1), self.losses, linewidth=0.6)
        axes.set(xlabel="step", ylabel="loss per character (nats)", title="Training loss")
        figure.savefig(self.flags.plot)
        print(f"loss curve: {self.flags.plot}")
