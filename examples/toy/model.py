"""A small character transducer. An example adds the loss, as the `forward` of a subclass."""

from typing import Any

import torch
from torch import Tensor, nn

import transduct
from toy.data import FRAMES_PER_SECOND, MELS, Batch

BLANK = 0
STRIDE = 6  # Feature frames to a frame of the encoder.
FRAME_SECONDS = STRIDE / FRAMES_PER_SECOND
ENCODER_WIDTH, JOINER_WIDTH = 160, 96


class Transducer(nn.Module):
    """A convolutional encoder, a predictor that sees two symbols, and a one-layer joiner."""

    def __init__(self, symbols: int) -> None:
        super().__init__()
        width = ENCODER_WIDTH
        self.front = nn.Conv1d(MELS, width, 2 * STRIDE - 1, STRIDE, padding=STRIDE - 1)
        self.layers = nn.ModuleList(nn.Conv1d(width, width, 3, padding=1) for _ in range(5))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(6))
        self.encoder_out = nn.Linear(width, JOINER_WIDTH)
        self.last = nn.Embedding(symbols, JOINER_WIDTH)
        self.before_last = nn.Embedding(symbols, JOINER_WIDTH)
        self.predictor_out = nn.Linear(JOINER_WIDTH, JOINER_WIDTH)
        self.output = nn.Linear(JOINER_WIDTH, symbols)

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The encoder's output, [B, T, JOINER_WIDTH], and each utterance's T."""
        x = self.front(batch.features.mT).mT.relu()
        lengths = (batch.feature_lengths + STRIDE - 1) // STRIDE
        inside = (torch.arange(x.shape[1], device=x.device) < lengths[:, None])[..., None]
        for layer, norm in zip(self.layers, self.norms, strict=False):
            x = x + layer((norm(x) * inside).mT).mT.relu()
        return self.encoder_out(self.norms[-1](x)), lengths

    def predict(self, targets: Tensor) -> Tensor:
        """The predictor's output, [B, U+1, JOINER_WIDTH], for targets of shape [B, U]."""
        history = nn.functional.pad(targets, (2, 0), value=BLANK)
        embedded = self.last(history[:, 1:]) + self.before_last(history[:, :-1])
        return self.predictor_out(embedded.relu())

    def join(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        """The logits of each pair of an encoder's and a predictor's output. The two broadcast."""
        return self.output((encoded + predicted).relu())

    def decoder(self, **options: Any) -> transduct.Decoder:
        """A greedy decoder with a copy of the present weights."""
        # A sum of two embeddings is a convolution that picks one of each pair of their columns.
        pairs = torch.stack([self.before_last.weight, self.last.weight], dim=2)
        predictor = transduct.StatelessPredictor(
            pairs.flatten(1),
            convolution=torch.eye(2).expand(JOINER_WIDTH, 2, 2),
            projection=(self.predictor_out.weight, self.predictor_out.bias),
        )
        weight, bias = self.output.weight, self.output.bias
        return transduct.Decoder(predictor, weight, bias, blank=BLANK, activation="relu", **options)
