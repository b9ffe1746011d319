"""One small model for each loss of the crossing test, and its results in eager float64."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from transduct import k2
from transduct.torch import JointRNNTLoss, RNNTLoss, multiblank_loss, tdt_loss

FEATURES, HIDDEN, SYMBOLS = 6, 8, 10
BLANK = 2  # Two big blanks lie below it, and the labels above.
DURATIONS = [0, 1, 2]
VARIANTS = {"fastemit_lambda": 0.3, "delay_penalty": 0.1, "topology": "modified", "hat": True}


class Batch(NamedTuple):
    audio: Tensor
    text: Tensor
    targets: Tensor
    frames: Tensor
    labels: Tensor
    windows: Tensor
    cells: Tensor  # The rows of the padded logits that packed ones have.


def make_batch(frames, labels):
    generator = torch.Generator().manual_seed(len(frames))
    count, length, width = len(frames), max(frames), max(labels)
    frames, labels = torch.tensor(frames), torch.tensor(labels)
    t, u = torch.arange(length), torch.arange(width + 1)
    inside = (t < frames[:, None])[:, :, None] & (u <= labels[:, None])[:, None]
    return Batch(
        torch.randn(count, length, FEATURES, generator=generator),
        torch.randn(count, width + 1, FEATURES, generator=generator),
        torch.randint(BLANK + 1, SYMBOLS - len(DURATIONS), (count, width), generator=generator),
        frames,
        labels,
        torch.stack([u[:-1], u[:-1] + 4], 1).repeat(count, 1, 1),
        inside.flatten().nonzero()[:, 0],
    )


# Batch i is run after `torch.manual_seed(i)`, which makes `omega` fall one way for each.
BATCHES = [make_batch([12, 9, 7], [4, 2, 3]), make_batch([17, 11, 13, 8, 9], [6, 0, 3, 5, 2])]


class Model(nn.Module):
    """Its forward gives each utterance's cost."""

    def __init__(self):
        super().__init__()
        self.encoder, self.predictor = nn.Linear(FEATURES, HIDDEN), nn.Linear(FEATURES, HIDDEN)
        self.output = nn.Linear(HIDDEN, SYMBOLS)

    def forward(self, audio, text, targets, frames, labels, windows, cells):
        encoded, predicted = self.encoder(audio), self.predictor(text)
        return self.costs(encoded, predicted, (targets, frames, labels), windows, cells)

    def logits(self, encoded, predicted):
        return self.output((encoded[:, :, None] + predicted[:, None]).tanh())


class Plain(Model):
    def __init__(self, packed=False, **options):
        super().__init__()
        self.packed, self.criterion = packed, RNNTLoss(BLANK, reduction="none", **options)

    def costs(self, encoded, predicted, integers, windows, cells):
        logits = self.logits(encoded, predicted)
        if self.packed:
            return self.criterion(logits.flatten(0, 2)[cells], *integers, windows)
        return self.criterion(logits, *integers)


class Skipping(Model):
    def __init__(self, **options):
        super().__init__()
        self.options = {"blank": BLANK, "reduction": "none", "sigma": 0.05, **options}

    def costs(self, encoded, predicted, integers, windows, cells):
        loss = tdt_loss if "durations" in self.options else multiblank_loss
        return loss(self.logits(encoded, predicted), *integers, **self.options)


class Fused(Model):
    def __init__(self, windowed=False, **options):
        super().__init__()
        self.windowed = windowed
        self.criterion = JointRNNTLoss(blank=BLANK, reduction="none", **options)

    def costs(self, encoded, predicted, integers, windows, cells):
        windows = windows if self.windowed else None
        return self.criterion(encoded, predicted, *integers, windows, output_layer=self.output)


class Pruned(Model):
    """The steps of an icefall recipe."""

    def __init__(self):
        super().__init__()
        self.simple_am, self.simple_lm = nn.Linear(HIDDEN, SYMBOLS), nn.Linear(HIDDEN, SYMBOLS)

    def costs(self, encoded, predicted, integers, windows, cells):
        targets, frames, labels = integers
        boundary = torch.stack([0 * frames, 0 * frames, labels, frames], 1)
        options = {"termination_symbol": BLANK, "boundary": boundary, "reduction": "none"}
        simple, posteriors = k2.rnnt_loss_smoothed(
            self.simple_lm(predicted),
            self.simple_am(encoded),
            targets,
            lm_only_scale=0.25,
            am_only_scale=0.0,
            return_grad=True,
            **options,
        )
        ranges = k2.get_rnnt_prune_ranges(*posteriors, boundary, s_range=3)
        am, lm = k2.do_rnnt_pruning(encoded, predicted, ranges)
        logits = self.output((am + lm).tanh())
        return simple / 2 + k2.rnnt_loss_pruned(logits, targets, ranges, **options)


LOSSES = {
    "Plain": Plain,
    "Variants": lambda: Plain(packed=True, inplace=True, clamp=0.2, **VARIANTS),
    "TDT": lambda: Skipping(durations=DURATIONS, omega=0.5, delay_penalty=0.1),
    "Multi-blank": lambda: Skipping(big_blank_durations=[2, 4], fastemit_lambda=0.3),
    "Pruned": Pruned,
    "Fused": Fused,
    "Fused variants": lambda: Fused(windowed=True, dropout=0.25, clamp=0.2, **VARIANTS),
    "Fused TDT": lambda: Fused(durations=DURATIONS, omega=0.5, sigma=0.05),
}


def make_model(loss):
    torch.manual_seed(0)
    return LOSSES[loss]()


def upstream_of(costs):
    """A different factor for each utterance."""
    return torch.arange(1, costs.shape[-1] + 1, dtype=costs.dtype) / 2


def weighted(costs):
    return (costs * upstream_of(costs)).sum()


def take_gradients(model):
    """The parameters' gradients by name, which are then cleared."""
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return gradients


def step(model, batch, forward=None):
    """The costs, and the gradients of their weighted sum."""
    costs = (model if forward is None else forward)(*batch)
    weighted(costs).backward()
    return costs.detach(), take_gradients(model)


def in_float64(model):
    """What `step` is to give for each of the batches."""
    exact, results = copy.deepcopy(model).double(), []
    for seed, batch in enumerate(BATCHES):
        torch.manual_seed(seed)
        doubled = batch._replace(audio=batch.audio.double(), text=batch.text.double())
        results.append(step(exact, doubled))
    return results


def assert_right(got, wanted, bound=2e-5):
    """The costs and each gradient, in relative norm."""
    got, wanted = ({"costs": costs, **gradients} for costs, gradients in (got, wanted))
    assert got.keys() == wanted.keys()
    for name, exact in wanted.items():
        assert got[name].shape == exact.shape, name
        error = (got[name].double() - exact).norm() / exact.norm()
        assert error <= bound, f"{name} is off by {error:.2g}"
