"""Streams frames through the decoder of an icefall-style model, and prints its partial results.

The model learns a toy task first: each frame shows a letter or nothing, under some noise.

python examples/stream_stateless.py
"""

import torch
from torch import Tensor, nn

import transduct
import transduct.torch

SYMBOLS = "_ehlo wrd"  # The first is the blank.
WIDTH = 32
CONTEXT = 2  # The tokens that the predictor sees.
FRAMES_A_LETTER = 3
FRAMES_A_PUSH = 6


class Transducer(nn.Module):
    """The parts and names of icefall's stateless recipes, with one linear layer for an encoder."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder_proj = nn.Linear(len(SYMBOLS), WIDTH)
        self.embedding = nn.Embedding(len(SYMBOLS), WIDTH)
        self.conv = nn.Conv1d(WIDTH, WIDTH, CONTEXT, groups=WIDTH // 4, bias=False)
        self.decoder_proj = nn.Linear(WIDTH, WIDTH)
        self.output_linear = nn.Linear(WIDTH, len(SYMBOLS))

    def predict(self, targets: Tensor) -> Tensor:
        """[B, U] to [B, U+1, WIDTH]. The history starts with blanks."""
        embedded = self.embedding(nn.functional.pad(targets, (CONTEXT, 0)))
        return self.decoder_proj(self.conv(embedded.mT).mT.relu())


def decoder_of(model: Transducer, beam: int) -> transduct.Decoder:
    predictor = transduct.StatelessPredictor(
        model.embedding.weight,
        convolution=model.conv.weight,
        projection=(model.decoder_proj.weight, model.decoder_proj.bias),
    )
    output = model.output_linear
    return transduct.Decoder(
        predictor, output.weight, output.bias, blank=0, topology="modified", beam=beam
    )


def features_of(targets: Tensor) -> Tensor:
    """[B, U] to [B, T, symbols]: each letter's frame is followed by blank ones."""
    shown = nn.functional.pad(targets[..., None], (0, FRAMES_A_LETTER - 1)).flatten(1)
    features = nn.functional.one_hot(shown, len(SYMBOLS)).float()
    return features + 0.1 * torch.randn_like(features)


def train(model: Transducer, steps: int = 60, batch: int = 16, letters: int = 6) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    lengths = torch.full([batch], letters)
    for _ in range(steps):
        targets = torch.randint(1, len(SYMBOLS), (batch, letters))
        loss = transduct.torch.joint_rnnt_loss(
            model.encoder_proj(features_of(targets)),
            model.predict(targets),
            model.output_linear.weight,
            model.output_linear.bias,
            targets,
            lengths * FRAMES_A_LETTER,
            lengths,
            blank=0,
            topology="modified",
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def text_of(tokens: list[int]) -> str:
    return "".join(SYMBOLS[token] for token in tokens)


def main() -> None:
    torch.manual_seed(0)
    model = Transducer()
    train(model)
    said = torch.tensor([[SYMBOLS.index(letter) for letter in "hello world"]])

    stream = decoder_of(model, beam=4).stream()
    for features in features_of(said)[0].split(FRAMES_A_PUSH):
        partial = stream.push(model.encoder_proj(features))
        text = text_of(partial.tokens)
        print(f"frame {stream.frames:2}: {text[: partial.final]}[{text[partial.final :]}]")
    best = stream.finish()[0]
    print(f"heard {text_of(best.tokens)!r} at frames {best.frames}, with score {best.score:.2f}")


if __name__ == "__main__":
    main()
