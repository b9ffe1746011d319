"""docs/recipes.md: each recipe has the dense or enumerated value, and does what it is for."""

import copy
import re
from pathlib import Path
from types import SimpleNamespace

import jiwer
import pytest
import torch

from tiny_parakeet import BLANK, SYMBOLS, tiny_model
from transduct import Decoder
from transduct.torch import joint_rnnt_loss

PAGE = (Path(__file__).parents[3] / "docs/recipes.md").read_text()
FRAMES = torch.randn(2, 4, 12, generator=torch.Generator().manual_seed(0))
FRAME_COUNTS, LABEL_COUNTS = torch.tensor([4, 3]), torch.tensor([3, 2])
LABELS, TEXTS = torch.tensor([[5, 6, 7], [8, 5, 0]]), ["5 6 7", "8 5"]
INTEGERS = LABELS, FRAME_COUNTS, LABEL_COUNTS


@pytest.fixture(scope="module")
def page():
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S)), names)
    return SimpleNamespace(**names)


def new_model(kind, seed=0):
    settings = {"durations": [0, 1, 2]} if kind == "TDT" else {}
    model = tiny_model(kind, max_symbols_per_step=3, **settings)
    torch.manual_seed(seed)
    for parameter in trained_parts(model):
        torch.nn.init.normal_(parameter, std=0.4)
    return model


def trained_parts(model):
    return [*model.decoder.parameters(), *model.joint.parameters()]


def lattice(model, b, labels):
    """The log-probabilities of the tokens and of the durations, from transformers' own joint."""
    predicted = model.decoder(torch.tensor([[BLANK, *labels]]))
    logits = model.joint(predicted, FRAMES[b, : FRAME_COUNTS[b], None])
    return [x.log_softmax(-1) for x in logits.tensor_split([len(SYMBOLS)], -1)]


def paths(scores, labels, t=0, u=0):
    """Each path from a cell on, as its log-probability and its cells."""
    (tokens, durations), frames = scores, len(scores[0])
    if durations.shape[-1]:
        arcs = [(BLANK, d, durations[t, u, d]) for d in (1, 2)]
        arcs += [(x, d, durations[t, u, d]) for x in labels[u : u + 1] for d in (0, 1, 2)]
    else:
        arcs = [(BLANK, 1, 0), *((x, 0, 0) for x in labels[u : u + 1])]
    for token, duration, extra in arcs:
        score, cell = tokens[t, u, token] + extra, (t + duration, u + (token != BLANK))
        if cell[0] < frames:
            for rest, cells in paths(scores, labels, *cell):
                yield score + rest, [(t, u), *cells]
        elif token == BLANK and cell == (frames, len(labels)):
            yield score, [(t, u)]


def assert_same(ours, wanted, model, tolerance):
    results = [(x, *torch.autograd.grad(x, trained_parts(model))) for x in (ours, wanted)]
    assert all(x.any() for x in results[1])
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def train(model, loss, steps, rate=0.03):
    optimizer = torch.optim.Adam(trained_parts(model), rate)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return model


def fitted(page, model, integers=INTEGERS, frames=FRAMES, steps=60):
    def loss():
        joiner = page.joiner_of(model, frames, integers[0])
        return joint_rnnt_loss(*joiner, *integers, **page.options_of(model))

    return train(model, loss, steps)


def heard(page, model):
    found = Decoder.from_model(model, 4).decode(FRAMES, FRAME_COUNTS)
    return [page.decode(best.tokens) for best, *_ in found]


def distilled(page, student, teacher, **options):
    joiners = (page.joiner_of(x, FRAMES, LABELS) for x in (student, teacher))
    return page.distillation_loss(*joiners, INTEGERS, page.options_of(student), **options)


@pytest.mark.parametrize("kind", ["RNNT", "TDT"])
@pytest.mark.parametrize(("options", "tolerance"), [({"threshold": 0}, 1e-4), ({}, 1e-2)])
def test_distillation_is_the_divergence_along_the_teachers_paths(page, kind, options, tolerance):
    student, teacher = new_model(kind, 1), fitted(page, new_model(kind), steps=20)
    teacher.requires_grad_(False)
    wanted = 0
    for b, row in enumerate(LABELS.tolist()):
        labels = row[: LABEL_COUNTS[b]]
        ours, theirs = (lattice(x, b, labels) for x in (student, teacher))
        cells = sum((y.exp() * (y - x)).sum(-1) for x, y in zip(ours, theirs, strict=True))
        scores, visited = zip(*paths(theirs, labels), strict=True)
        along = torch.stack([sum(cells[cell] for cell in path) for path in visited])
        wanted = wanted + torch.stack(scores).softmax(0) @ along / 2
    assert_same(distilled(page, student, teacher, **options), wanted, student, tolerance)


def test_a_student_comes_to_hear_what_its_teacher_does(page):
    student, teacher = new_model("TDT", 1), fitted(page, new_model("TDT"))
    assert heard(page, student) != heard(page, teacher) == TEXTS
    train(student, lambda: distilled(page, student, teacher), 60)
    assert heard(page, student) == TEXTS


def risk(page, model):
    return page.expected_word_errors(model, FRAMES, FRAME_COUNTS, TEXTS, page.decode)


@pytest.mark.parametrize("kind", ["RNNT", "TDT"])
def test_the_expected_errors_are_those_of_all_paths(page, kind):
    model, wanted = fitted(page, new_model(kind), steps=15), 0
    found = Decoder.from_model(model, 4, restart_after=0).decode(FRAMES, FRAME_COUNTS)
    for b, hypotheses in enumerate(found):
        rows = [x.tokens for x in hypotheses]
        scores = [torch.stack([s for s, _ in paths(lattice(model, b, x), x)]) for x in rows]
        errors = [jiwer.wer(TEXTS[b], page.decode(x)) * int(LABEL_COUNTS[b]) for x in rows]
        shares = torch.stack([x.logsumexp(0) for x in scores]).softmax(0)
        wanted = wanted + shares @ torch.tensor(errors) / 2
    assert_same(risk(page, model), wanted, model, 1e-4)


def test_minimum_word_error_training_mends_the_best_text(page):
    """The model has learnt a wrong word from two of three transcripts."""
    wrong = LABELS.masked_fill(LABELS == 5, 9)
    integers = torch.cat([LABELS, wrong, wrong]), FRAME_COUNTS.repeat(3), LABEL_COUNTS.repeat(3)
    model = fitted(page, new_model("TDT"), integers, FRAMES.repeat(3, 1, 1), steps=100)
    before = copy.deepcopy(model)
    train(model, lambda: risk(page, model), 30, rate=0.01)
    assert heard(page, before) == ["9 6 7", "8 9"]
    assert heard(page, model) == TEXTS
    assert risk(page, model) < risk(page, before) / 4
