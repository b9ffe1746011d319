"""Alignment and occupancy with the joiner inside, and under TDT."""

import math
import random

import pytest
import torch

from planted_speech import PlantedModel
from transduct.torch import joint_rnnt_align, joint_rnnt_occupancy, rnnt_align, rnnt_occupancy
from variant_reference import make_joiner, paths, random_variants, utterances

pytestmark = pytest.mark.usefixtures("shortlists_at_any_size")

VARIANTS = [
    {},
    {"topology": "modified"},
    {"topology": "constrained"},
    {"hat": True, "delay_penalty": 0.02},
    {"durations": [0, 1, 2], "sigma": 0.05},
    {"durations": [3, 1]},
]
each_function = pytest.mark.parametrize("function", [joint_rnnt_align, joint_rnnt_occupancy])


def label_probability(row, label, options):
    row = row[: len(row) - len(options.get("durations", []))]
    if options.get("hat"):
        return row[1:].softmax(0)[label - 1].item() * (-row[0]).sigmoid().item()
    return row.softmax(0)[label].item()


@pytest.mark.float64
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_against_every_path(device, variant):
    rng = random.Random(str(variant))
    extra = len(variant.get("durations", []))
    for seed in range(6):
        shapes = [(rng.randint(1, 5), rng.randint(0, 3)) for _ in range(2)]
        joiner = make_joiner(shapes, 6, 5 + extra, [0, *range(-extra, 0)], device, seed, seed % 2)
        joiner = joiner.map(lambda x: 2 * x.double())
        options = {} if extra else random_variants(rng, joiner.integers)
        options = {**options, **variant, "blank": 0}
        arguments = *joiner.floats, *joiner.integers
        found = joint_rnnt_align(*arguments, **options)
        occupancy = joint_rnnt_occupancy(*arguments, **options)

        options.pop("fastemit_lambda", None)
        batch = joiner.logits()
        unfused = batch.logits, *batch.integers
        torch.testing.assert_close(rnnt_align(*unfused, **options), (found.frames, found.score))
        torch.testing.assert_close(rnnt_occupancy(*unfused, **options), occupancy)
        for b, (logits, labels, own) in enumerate(utterances(batch, options)):
            logits = logits.detach()
            every = paths(logits, labels, **own)
            score, frames, cells = max(every, key=lambda x: x[0], default=(-math.inf, [], []))
            assert found.score[b].item() == pytest.approx(float(score), rel=1e-12)
            padding = found.frames.shape[1] - len(frames)
            assert found.frames[b].tolist() == frames + [-1] * padding
            arrivals = [
                min((t for t, column in cells if column == u + 1), default=len(logits))
                for u in range(len(frames))
            ]
            durations = [end - start for start, end in zip(frames, arrivals, strict=True)]
            assert found.durations[b].tolist() == durations + [0] * padding
            wanted = [label_probability(logits[t, u], labels[u], own) for u, t in enumerate(frames)]
            assert found.confidences[b].tolist() == pytest.approx(wanted + [0] * padding)

            visits = torch.zeros(occupancy.shape[1:], dtype=torch.float64)
            for score, _, cells in every:
                visits[tuple(zip(*cells, strict=True))] += score.exp()
            torch.testing.assert_close(occupancy[b].cpu(), visits / (visits[0, 0] if every else 1))


@pytest.mark.parametrize("transcript", ["right", "partly wrong", "wrong"])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_shortlist_changes_no_result(device, variant, transcript):
    model = PlantedModel("regular")
    said, other = model.passage(40, loudness=19), model.passage(40)
    kept = {"right": 40, "partly wrong": 25, "wrong": 0}[transcript]
    said.tokens[kept:] = other.tokens[kept:]
    encoded, predicted, weight, bias, *integers = (
        torch.tensor(x) for x in model.joiner_inputs(said)
    )
    extra = len(variant.get("durations", []))
    weight, bias = torch.cat([weight, weight[1 : 1 + extra] / 8]), torch.cat([bias, bias[:extra]])
    options = {"blank": 0, **variant}
    logits = (encoded[:, :, None] + predicted[:, None]).double() @ weight.double().T + bias
    arguments = [x.to(device) for x in (encoded, predicted, weight, bias, *integers)]

    found = joint_rnnt_align(*arguments, activation="identity", **options)
    frames, score = rnnt_align(logits, *integers, **options)
    assert torch.equal(found.frames.cpu(), frames)
    torch.testing.assert_close(found.score.cpu().double(), score, rtol=1e-5, atol=1e-4)
    occupancy = joint_rnnt_occupancy(*arguments, activation="identity", **options)
    dense = joint_rnnt_occupancy(*arguments, activation="identity", tolerance=0, **options)
    torch.testing.assert_close(occupancy, dense, rtol=0, atol=1e-6)
    wanted = rnnt_occupancy(logits, *integers, **options)
    torch.testing.assert_close(occupancy.cpu().double(), wanted, rtol=0, atol=1e-4)


@each_function
def test_the_options_of_training_change_nothing(device, function):
    joiner = make_joiner([(9, 3), (2, 4)], device=device).leaves()
    arguments, options = (*joiner.floats, *joiner.integers), {"blank": 0, "topology": "modified"}
    wanted = function(*arguments, **options)
    options |= {"dropout": 0.5, "clamp": 0.1, "fastemit_lambda": 0.5, "zero_infinity": True}
    found = function(*arguments, **options)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert not found[-1].requires_grad
    with pytest.raises(AssertionError):
        torch.testing.assert_close(function(*arguments, **options, training=True), wanted)


def test_empty_and_bad_utterances_spare_the_others(device):
    joiner = make_joiner([(0, 0), (0, 2), (5, 2), (5, 2)], device=device)
    arguments = *joiner.floats, *joiner.integers
    clean = joint_rnnt_align(*arguments, blank=0)
    joiner.encoder[2, 1] = math.nan
    found = joint_rnnt_align(*arguments, blank=0)
    assert found.score[:2].tolist() == [0, -math.inf] and found.score[2].isnan()
    assert (found.frames[:3] == -1).all() and not found.confidences[:3].any()
    assert all(torch.equal(ours[3], theirs[3]) for ours, theirs in zip(found, clean, strict=True))
    assert joint_rnnt_occupancy(*arguments, blank=0)[2].isnan().all()

    empty = [x if i in (2, 3) else x[:0] for i, x in enumerate(arguments)]
    assert [x.shape for x in joint_rnnt_align(*empty, blank=0)] == [(0, 2)] * 3 + [(0,)]
    assert joint_rnnt_occupancy(*empty, blank=0).shape == (0, 5, 3)


@pytest.mark.kernels
@each_function
def test_compiles_as_one_graph_and_follows_autocast(device, function):
    def call(*arguments):
        return function(*arguments, blank=0, durations=[0, 1], activation="relu")

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for shapes in ([(9, 3), (4, 1)], [(12, 5), (7, 2), (3, 3)]):
        joiner = make_joiner(shapes, reserved=(0, -1, -2), device=device)
        arguments = *joiner.floats, *joiner.integers
        torch.testing.assert_close(compiled(*arguments), call(*arguments), rtol=0, atol=0)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        rounded = call(*arguments)[-1]
    assert not torch.equal(rounded, call(*arguments)[-1])
    torch.testing.assert_close(rounded, call(*arguments)[-1], rtol=0.02, atol=0.02)


@each_function
def test_bad_input_is_named(device, function):
    joiner = make_joiner([(9, 3), (4, 1)], device=device)
    arguments = *joiner.floats, *joiner.integers
    with pytest.raises(TypeError, match=f"{function.__name__}.*reduction"):
        function(*arguments, blank=0, reduction="sum")
    with pytest.raises(ValueError, match=r"predictor_out has shape \[2, 4\]"):
        function(joiner.encoder, joiner.predictor[..., 0], *arguments[2:], blank=0)
    joiner.targets[1, 0] = 0
    with pytest.raises(ValueError, match=r"targets.*utterance 1 is 0.*blank"):
        function(*arguments, blank=0)
