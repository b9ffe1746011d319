"""One transducer in two processes: the encoder on rank 0, the joiner and the loss on rank 1.

    torchrun --standalone --nproc-per-node 2 examples/split_model.py
    python examples/split_model.py    # The same losses from one process.

Each step is cut into micro-batches. Activations and their gradients travel on side streams, in
buffers from the allocator, so each rank computes one micro-batch while the next is on its way.
"""

import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

import transduct
from transduct.torch import rnnt_loss

STEPS, MICRO_BATCHES = 5, 4
B, T, U, V, H, FEATURES = 4, 40, 8, 16, 64, 20
BLANK = 0


class Batch(NamedTuple):
    """Made from a seed, so that both ranks have it."""

    features: torch.Tensor
    targets: torch.Tensor
    frames: torch.Tensor
    labels: torch.Tensor


def micro_batches() -> list[Batch]:
    """Random utterances of unequal lengths."""
    torch.manual_seed(1)
    return [
        Batch(
            torch.randn(B, T, FEATURES),
            torch.randint(1, V, (B, U)),
            torch.randint(T // 2, T + 1, (B,)),
            torch.randint(U // 2, U + 1, (B,)),
        )
        for _ in range(MICRO_BATCHES)
    ]


class Head(nn.Module):
    """The predictor, the joiner and the loss."""

    def __init__(self) -> None:
        super().__init__()
        self.predictor = nn.Embedding(V, H)
        self.joiner = nn.Linear(H, V)

    def forward(self, encoded: torch.Tensor, batch: Batch) -> torch.Tensor:
        """This micro-batch's share of the step's loss."""
        predicted = self.predictor(nn.functional.pad(batch.targets, (1, 0), value=BLANK))
        logits = self.joiner(torch.tanh(encoded[:, :, None] + predicted[:, None]))
        return rnnt_loss(logits, batch.targets, batch.frames, batch.labels, BLANK) / MICRO_BATCHES


class Link:
    """Carries [B, T, H] tensors to and from the other rank, on one side stream each way."""

    def __init__(self) -> None:
        self.comm = transduct.Communicator()
        self.peer = 1 - self.comm.rank
        self.pool = transduct.Allocator()
        self.outbound, self.inbound = transduct.Stream(), transduct.Stream()

    def buffer(self, stream: transduct.Stream | None) -> tuple[transduct.Block, torch.Tensor]:
        """A block for the later work of `stream`, and a tensor over it."""
        block = self.pool.allocate(torch.float32.itemsize * math.prod((B, T, H)), stream)
        return block, torch.from_dlpack(block).view(torch.float32).view(B, T, H)

    def send(self, tensor: torch.Tensor) -> None:
        """Return at once. The allocator reuses the buffer only after the stream has sent it."""
        block, buffer = self.buffer(None)
        buffer.copy_(tensor.detach())
        block.share(self.outbound)
        self.comm.send(buffer, self.peer, self.outbound)
        block.release(self.outbound)
        block.release()

    def receive(self, count: int) -> Iterator[torch.Tensor]:
        """Queue `count` receives, then lend each tensor once it has arrived."""
        pending = []
        for _ in range(count):
            block, buffer = self.buffer(self.inbound)
            self.comm.recv(buffer, self.peer, self.inbound)
            pending.append((block, buffer, self.inbound.record()))
        for block, buffer, arrival in pending:
            arrival.synchronize()
            self.comm.check()
            yield buffer
            block.release(self.inbound)


def whole_step(encoder: nn.Module, head: Head, batches: list[Batch]) -> float:
    """Forward and backward in one process."""
    total = 0.0
    for batch in batches:
        loss = head(encoder(batch.features), batch)
        loss.backward()
        total += loss.item()
    return total


def encoder_step(encoder: nn.Module, batches: list[Batch], link: Link) -> None:
    """Rank 0."""
    outputs = []
    for batch in batches:
        outputs.append(encoder(batch.features))
        link.send(outputs[-1])
    for gradient, encoded in zip(link.receive(len(batches)), outputs, strict=True):
        encoded.backward(gradient)


def head_step(head: Head, batches: list[Batch], link: Link) -> float:
    """Rank 1."""
    total = 0.0
    for encoded, batch in zip(link.receive(len(batches)), batches, strict=True):
        loss = head(encoded.requires_grad_(), batch)
        loss.backward()
        link.send(encoded.grad)
        total += loss.item()
    return total


def main() -> None:
    """Train for a few steps and print the losses."""
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(FEATURES, H), nn.ReLU(), nn.Linear(H, H))
    head = Head()
    # Each rank updates only the parameters that got a gradient there.
    optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.005)
    batches = micro_batches()
    link = Link() if "RANK" in os.environ else None
    for step in range(STEPS):
        optimizer.zero_grad()
        if link is None:
            print(f"step {step}: loss {whole_step(encoder, head, batches):.6f}")
        elif link.comm.rank == 0:
            encoder_step(encoder, batches, link)
        else:
            print(f"step {step}: loss {head_step(head, batches, link):.6f}")
        optimizer.step()
    if link is not None:
        link.comm.close()


if __name__ == "__main__":
    main()
