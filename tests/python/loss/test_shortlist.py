"""Attacks on the shortlist forward pass. It must give what `tolerance=0` gives."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import transduct
from transduct._arrays.frameworks import Framework
from transduct._loss.joint import INPUT_NAMES, JointRun
from transduct._loss.keywords import check_options

pytestmark = pytest.mark.usefixtures("shortlists_at_any_size")

FRAMES, LABELS, TOKENS = 90, 24, 120
RIVAL = TOKENS - 1  # Never a label.
VARIANTS = [
    {},
    {"topology": "modified"},
    {"topology": "constrained", "fastemit_lambda": 0.5},
    {"hat": True},
    {"durations": [0, 1, 2], "sigma": 0.05},
    {"delay_penalty": 0.05},
    {"clamp": 0.02},
    {"dropout": 0.05},
]


class Speech:
    """One utterance for a joiner that copies its inputs, so that a test can write the logits."""

    def __init__(self, seed, options, sureness=14.0, labels=None):
        self.random, self.options, self.sureness = np.random.default_rng(seed), options, sureness
        width = TOKENS + len(options.get("durations", []))
        self.labels = self.random.integers(1, RIVAL, LABELS) if labels is None else np.array(labels)
        self.encoded = self.random.normal(size=(FRAMES, width))
        self.predicted = self.random.normal(size=(len(self.labels) + 1, width)) / 2
        self.encoded[:, 0] += sureness
        self.weight = np.eye(width)

    def say(self, labels, first=0, end=FRAMES, extra=0.0):
        """Favour each label as much as blank, at evenly spaced frames."""
        times = np.linspace(first, end - 1, len(labels)).astype(int)
        self.encoded[times, labels] = self.encoded[times, 0] + extra
        return self

    def arguments(self, dtype):
        floats = [x.astype(dtype) for x in (self.encoded[None], self.predicted[None], self.weight)]
        return [*floats, None], [self.labels[None].astype(int), [FRAMES], [len(self.labels)]]

    def run(self, dtype=np.float32, **more):
        floats, integers = self.arguments(dtype)
        options = {"blank": 0, "activation": "identity", "seed": 1, **self.options, **more}
        return transduct.joint_rnnt_loss(*floats, *integers, **options)

    def share_exact(self):
        floats, integers = self.arguments(np.float32)
        arrays = Framework()
        inputs = dict(zip(INPUT_NAMES, floats, strict=True))
        options = check_options(0, activation="identity", **self.options)
        run = JointRun(arrays, inputs, arrays.integer_views(*integers, None), options)
        return run.statistics().exact_cells / (FRAMES * (len(self.labels) + 1))

    def check(self, dtype=np.float32):
        cost, gradients = self.run(dtype)
        dense_cost, dense = self.run(dtype, tolerance=0)
        assert np.isfinite(dense_cost).all()
        np.testing.assert_allclose(cost, dense_cost, rtol=1e-13 if dtype is np.float64 else 5e-7)
        for ours, wanted in zip(gradients[:3], dense[:3], strict=True):
            ours, wanted = ours.astype(float), wanted.astype(float)
            bound = 2e-3 if dtype is np.float16 else 2e-5
            size = np.linalg.norm(wanted)
            if "clamp" in self.options:  # Clamped terms of equal size may cancel altogether.
                size = max(size, self.options["clamp"])
            assert np.linalg.norm(ours - wanted) <= bound * size


def right(seed, options):
    speech = Speech(seed, options)
    return speech.say(speech.labels)


def wrong(seed, options):
    speech = Speech(seed, options)
    return speech.say(speech.random.integers(1, TOKENS, LABELS), extra=6)


def shuffled(seed, options):
    speech = Speech(seed, options)
    return speech.say(speech.random.permutation(speech.labels), extra=6)


def said_twice(seed, options):
    """Two alignments of about equal weight, one in each half."""
    speech = Speech(seed, options)
    half = FRAMES // 2
    speech.say(speech.labels, 0, half)
    speech.encoded[half:] = speech.encoded[:half]
    return speech


def rival(seed, options):
    """The alignment that looks best on the shortlist passes where a rival symbol wins by far."""
    speech = said_twice(seed, options)
    speech.say(speech.labels, 0, FRAMES // 2, extra=2)
    speech.encoded[speech.random.integers(0, FRAMES, 9), RIVAL] += speech.sureness + 25
    speech.encoded[:, RIVAL] -= 8
    speech.predicted[speech.random.integers(0, LABELS, 5), RIVAL] += 12
    return speech


def nearly_free(seed, options):
    """The predictor favours the next label and the encoder its frame, so one path has it all."""
    speech = Speech(seed, options, 40.0, np.random.default_rng(seed).permutation(100)[:LABELS] + 1)
    speech.say(speech.labels, extra=-25)
    speech.encoded[:, 1:TOKENS] -= 25 * (speech.encoded[:, 1:TOKENS] < 8)
    speech.predicted[np.arange(LABELS), speech.labels] += 45
    return speech


def huge(seed, options):
    speech = shuffled(seed, options)
    speech.weight *= 3e3
    return speech


def repeated(seed, options):
    speech = Speech(seed, options, labels=[7] * 10 + [9, 7] * 7)
    return speech.say(speech.labels)


def empty(seed, options):
    return Speech(seed, options, labels=[]).say([5, RIVAL], extra=3)


@pytest.mark.parametrize(
    "attack", [right, wrong, shuffled, said_twice, rival, nearly_free, huge, repeated, empty]
)
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**32), options=st.sampled_from(VARIANTS))
def test_gives_what_the_dense_pass_gives(attack, seed, options):
    attack(seed, options).check()


@pytest.mark.parametrize("attack", [right, wrong, shuffled, said_twice, rival, nearly_free])
def test_attacks_meet_the_shortlist_and_not_the_dense_pass(attack):
    assert min(attack(seed, {}).share_exact() for seed in range(4)) < 0.95


def test_nearly_free_is_so():
    assert 0 < nearly_free(0, {}).run()[0] < 1e-4


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("attack", [right, rival])
def test_other_dtypes(attack, dtype):
    attack(0, {}).check(dtype)


@pytest.mark.parametrize("tolerance", [1e-1, 1e-3, 1e-5])
@pytest.mark.parametrize("attack", [right, wrong, said_twice, rival])
def test_documented_bound_holds_at_any_tolerance(attack, tolerance):
    speech = attack(1, {})
    logits = speech.encoded[None, :, None] + speech.predicted[None, None]
    (cost,), exact = transduct.rnnt_loss(logits, *speech.arguments(np.float64)[1])
    (ours,), (of_encoded, *_) = speech.run(np.float64, tolerance=tolerance)
    assert ours == pytest.approx(cost, rel=1e-13)
    assert np.abs(of_encoded - exact.sum(2)).sum() <= tolerance * np.abs(exact).sum()


@pytest.mark.parametrize("topology", ["regular", "modified"])
@pytest.mark.parametrize(("frames", "mask"), [(12, np.finfo("f4").min), (40, -1e37)])
def test_cost_that_overflows_only_once_exact_has_no_gradient(topology, frames, mask):
    """Blank is masked, which its shortlist of one symbol can't show."""
    random = np.random.default_rng(0)
    floats = [random.normal(size=x).astype("f4") for x in [(1, frames, 8), (1, 1, 8), (64, 8), 64]]
    floats[3][[0, 9]] = mask, 20
    integers = np.zeros((1, 0), int), [frames], [0]
    cost, gradients = transduct.joint_rnnt_loss(*floats, *integers, blank=0, topology=topology)
    assert cost[0] == np.inf and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_bad_weight_off_the_shortlist_shows(bad):
    speech = right(0, {})
    speech.weight[RIVAL, 0] = bad
    cost, gradients = speech.run()
    assert np.isnan(cost).all() and np.isnan(gradients[2]).all()
