"""A small character transducer."""

import torch
from torch import Tensor, nn

from speech_data import MELS
from speech_recipe import Recipe

STRIDE = 6  # Feature frames to a step of the encoder.


class Transducer(nn.Module):
    """A convolutional encoder, a predictor that sees two symbols, and a one-layer joiner."""

    def __init__(self, symbols: int, recipe: Recipe, width: int = 160, joint: int = 96) -> None:
        super().__init__()
        self.recipe = recipe
        # Speech can have more than one character in 60 ms, but hardly in 30.
        self.frames_a_step = 2 if recipe.one_label_a_frame else 1
        self.frame_seconds = 0.01 * STRIDE / self.frames_a_step
        self.front = nn.Conv1d(MELS, width, 2 * STRIDE - 1, STRIDE, padding=STRIDE - 1)
        self.layers = nn.ModuleList(nn.Conv1d(width, width, 3, padding=1) for _ in range(5))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(6))
        self.encoder_out = nn.Linear(width, self.frames_a_step * joint)
        self.last = nn.Embedding(symbols, joint)
        self.before_last = nn.Embedding(symbols, joint)
        self.predictor_out = nn.Linear(joint, joint)
        self.output = nn.Linear(joint, symbols + len(recipe.durations))
        if recipe.loss == "pruned":  # The additive joiner that chooses the cells to keep.
            self.simple_encoder_out = nn.Linear(joint, symbols)
            self.simple_predictor_out = nn.Linear(joint, symbols)

    def encode(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """[B, frames, MELS] to [B, T, joint], and each utterance's T."""
        x = self.front(features.mT).mT.relu()
        lengths = (lengths + STRIDE - 1) // STRIDE
        inside = (torch.arange(x.shape[1], device=x.device) < lengths[:, None])[..., None]
        for layer, norm in zip(self.layers, self.norms, strict=False):
            x = x + layer((norm(x) * inside).mT).mT.relu()
        x = self.encoder_out(self.norms[-1](x))
        return x.unflatten(2, (self.frames_a_step, -1)).flatten(1, 2), lengths * self.frames_a_step

    def predict(self, targets: Tensor) -> Tensor:
        """[B, U] to [B, U+1, joint]."""
        history = nn.functional.pad(targets, (2, 0), value=self.recipe.blank)
        return self.predictor_out(
            (self.last(history[:, 1:]) + self.before_last(history[:, :-1])).relu()
        )

    def join(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        """The logits of each pair; the two broadcast."""
        return self.output((encoded + predicted).relu_())
