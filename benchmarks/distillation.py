"""The distillation of docs/recipes.md on `parakeet8`, beside the same loss on the whole lattice.

The teacher is Parakeet, and the student is Parakeet with noise in its output layer. The whole
lattice is timed on the shortest utterance, in pieces that fit in memory, and scaled by the cells.
"""

import re
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from transduct._cli.bench import parakeet
from transduct._runtime.machine import describe_machine
from transduct.torch import joint_rnnt_occupancy

PAGE = Path(__file__).parents[1] / "docs/recipes.md"
FLOATS = "encoder_out", "predictor_out", "weight", "bias"
INTEGERS = "targets", "logit_lengths", "target_lengths"
FRAMES_IN_A_PIECE = 32


def whole_lattice(student: list[Tensor], teacher: list[Tensor], batch: Any, options: Any) -> float:
    """The loss of a batch of one. Its gradient is left in the student's tensors."""
    occupancy = joint_rnnt_occupancy(*teacher, *(batch[x] for x in INTEGERS), **options)[0]
    total, tokens = 0.0, len(teacher[2]) - len(options["durations"])
    for times in torch.arange(len(occupancy)).split(FRAMES_IN_A_PIECE):
        ours, theirs = (
            torch.nn.functional.linear((frames[0, times, None] + predicted[0]).relu(), weight, bias)
            for frames, predicted, weight, bias in (student, teacher)
        )
        x, y = (
            torch.cat([part.log_softmax(2) for part in logits.tensor_split([tokens], 2)], 2)
            for logits in (ours, theirs)
        )
        loss = (occupancy[times] * (y.exp() * (y - x)).sum(2)).sum()
        loss.backward()
        total += loss.item()
    return total


def joiners(batch: Any) -> tuple[list[Tensor], list[Tensor]]:
    teacher = [batch[name] for name in FLOATS]
    student = [x.clone() for x in teacher]
    noise = torch.randn(student[2].shape, generator=torch.Generator().manual_seed(0))
    student[2] += 0.3 * student[2].std() * noise
    return [x.requires_grad_() for x in student], teacher


def main() -> None:
    print("{cpu}, {instruction_set}, {threads} threads".format(**describe_machine()))
    recipe: dict[str, Any] = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)), recipe)
    batch: Any = parakeet.parakeet8()
    options = {"blank": batch["blank"], "durations": batch["durations"], "activation": "relu"}

    def marked(batch: Any) -> tuple[float, float, Tensor]:
        (student, teacher), start = joiners(batch), time.perf_counter()
        loss = recipe["distillation_loss"](student, teacher, [batch[x] for x in INTEGERS], options)
        loss.backward()
        return time.perf_counter() - start, loss.item(), student[2].grad

    cells = batch["logit_lengths"] * (batch["target_lengths"] + 1)
    occupancy = joint_rnnt_occupancy(*(batch[x] for x in FLOATS + INTEGERS), **options)
    seconds = statistics.median(marked(batch)[0] for _ in range(3))
    print(f"marked cells: {(occupancy > 1e-3).sum()} of {cells.sum()}, {seconds:.2f} s")

    b = int(cells.argmin())
    frames, labels = batch["logit_lengths"][b], batch["target_lengths"][b]
    ends = {"encoder_out": frames, "predictor_out": labels + 1, "targets": labels}
    one = batch | {name: batch[name][b : b + 1, :end] for name, end in ends.items()}
    one |= {name: batch[name][b : b + 1] for name in INTEGERS[1:]}
    (student, teacher), start = joiners(one), time.perf_counter()
    wanted = whole_lattice(student, teacher, one, options)
    seconds = time.perf_counter() - start
    scaled = seconds * cells.sum() / cells[b]
    print(f"whole lattice: {seconds:.2f} s for {cells[b]} cells, so {scaled:.1f} s for all")
    _, loss, gradient = marked(one)
    error = (gradient - student[2].grad).norm() / gradient.norm()
    print(f"relative difference: loss {abs(loss / wanted - 1):.1e}, weight's gradient {error:.1e}")


if __name__ == "__main__":
    main()
