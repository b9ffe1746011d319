"""`transduct.jax` against fp64 autograd, and under JAX's transformations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import transduct
import variant_reference as reference
from transduct.jax import joint_rnnt_loss, rnnt_loss, tdt_loss

SHAPES = [(9, 4), (7, 2)]
BATCH = reference.make_batch(SHAPES, 9, reserved=(0, 6, 7, 8))
LOGITS, *INTEGERS = (tensor.numpy() for tensor in (BATCH.logits, *BATCH.integers))
FLOATS = [
    np.random.default_rng(0).normal(size=shape).astype("f4")
    for shape in [(2, 9, 12), (2, 5, 12), (9, 12), (9,)]
]
WINDOWS = np.array([[[0, 3], [1, 5], [3, 8], [5, 8]], [[0, 2], [2, 6], [0, 0], [0, 0]]])
UPSTREAM = np.array([0.5, -2], "f4")
DURATIONS = [0, 1, 2]
close = partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-5)


def costs_and_gradients(function, *floats):
    costs, pull_back = jax.vjp(function, *floats)
    return costs, *pull_back(UPSTREAM.astype(costs.dtype))


def plain(logits, **options):
    return rnnt_loss(logits, *INTEGERS, blank=0, **options)


def tdt(logits, **options):
    return tdt_loss(logits, *INTEGERS, blank=0, durations=DURATIONS, **options)


def joint(encoder_out, **options):
    return joint_rnnt_loss(encoder_out, *FLOATS[1:], *INTEGERS, blank=0, **options)


def gradient(loss, **options):
    return jax.grad(lambda x: loss(x, **options).sum())


LOSSES = pytest.mark.parametrize(
    ("loss", "x"), [(plain, LOGITS), (tdt, LOGITS), (joint, FLOATS[0])]
)


def for_reference(options):
    return {k: torch.from_numpy(v) if k == "windows" else v for k, v in options.items()}


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (rnnt_loss, {}),
        (rnnt_loss, {"topology": "modified", "delay_penalty": 0.1, "clamp": 0.2}),
        (rnnt_loss, {"hat": True, "fastemit_lambda": 0.3, "windows": WINDOWS}),
        (rnnt_loss, {"topology": "constrained", "fused_log_softmax": False}),
        (tdt_loss, {"durations": DURATIONS, "sigma": 0.05}),
    ],
)
def test_variants(loss, options):
    function = partial(costs_and_gradients, lambda x: loss(x, *INTEGERS, blank=0, **options))
    wanted = reference.expected(BATCH, torch.tensor(UPSTREAM), blank=0, **for_reference(options))
    for got, want in zip(jax.jit(function)(LOGITS), wanted, strict=True):
        close(got, want)
    close(loss(LOGITS, *INTEGERS, blank=0, **options), wanted[0])


@pytest.mark.parametrize(
    ("count", "options"), [(4, {"windows": WINDOWS}), (3, {"durations": DURATIONS, "sigma": 0.1})]
)
def test_the_fused_loss_is_the_loss_of_the_joiners_logits(count, options):
    def fused(encoded, predicted, weight, bias=None):
        return joint_rnnt_loss(encoded, predicted, weight, bias, *INTEGERS, blank=0, **options)

    def unfused(encoded, predicted, weight, bias=0):
        logits = jnp.tanh(encoded[:, :, None] + predicted[:, None]) @ weight.T + bias
        loss = tdt_loss if "durations" in options else rnnt_loss
        return loss(logits, *INTEGERS, blank=0, **options)

    got, wanted = (
        jax.jit(partial(costs_and_gradients, f))(*FLOATS[:count]) for f in (fused, unfused)
    )
    jax.tree.map(partial(close, atol=1e-4), got, wanted)
    close(fused(*FLOATS[:count]), wanted[0])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_dtypes(dtype):
    with jax.enable_x64(dtype == "float64"):
        logits, floats = LOGITS.astype(dtype), [x.astype(dtype) for x in FLOATS]
        wanted = transduct.rnnt_loss(logits, *INTEGERS, out=np.empty_like(logits))
        got = plain(logits), gradient(plain)(logits)
        costs, gradients = transduct.joint_rnnt_loss(*floats, *INTEGERS, blank=0)
        fused = partial(joint_rnnt_loss, blank=0)
        wanted += (costs, *gradients)
        got += (fused(*floats, *INTEGERS), *jax.grad(lambda x: fused(*x, *INTEGERS).sum())(floats))
    assert [x.dtype for x in got] == [x.dtype for x in wanted]
    assert all(map(np.array_equal, got, wanted))


def test_packed_logits_lists_and_an_utterance_without_labels():
    close(plain(BATCH.pack(BATCH.logits).numpy()), plain(LOGITS))
    close(rnnt_loss(jnp.zeros((1, 3, 1, 5)), [[]], [3], (0,), blank=0), [3 * np.log(5)])


@LOSSES
def test_transformations(loss, x):
    stack = np.stack([x, 2 * x, -x])
    wanted = np.stack([gradient(loss)(one) for one in stack])

    def scanned(xs):
        return jax.lax.scan(lambda total, one: (total + loss(one).sum(), None), 0.0, xs)[0]

    close(jax.jit(jax.vmap(gradient(loss)))(stack), wanted)
    close(gradient(jax.vmap(jax.vmap(loss), in_axes=1))(stack[None])[0], wanted)
    close(jax.jit(gradient(jax.checkpoint(jax.vmap(loss))))(stack), wanted)
    close(jax.grad(scanned)(stack), wanted)
    close(jax.jacrev(loss)(x).sum(0), wanted[0])


def test_vmap_over_lengths_and_options():
    def loss(frames, penalty):
        return rnnt_loss(LOGITS, INTEGERS[0], frames, INTEGERS[2], blank=0, delay_penalty=penalty)

    frames, penalties = np.array([[9, 7], [5, 6]]), np.array([0.25, 0.5])
    close(jax.vmap(loss)(frames, penalties), list(map(loss, frames, penalties)))


@pytest.mark.parametrize(
    ("loss", "x", "name"),
    [
        (plain, LOGITS, "delay_penalty"),
        (joint, FLOATS[0], "fastemit_lambda"),
        (tdt, LOGITS, "sigma"),
    ],
)
def test_a_schedule_is_traced_once(loss, x, name):
    traces = []

    @jax.jit
    def step(value):
        traces.append(value)
        return costs_and_gradients(partial(loss, **{name: value}), x)

    for value in 0.125, 0.25:
        jax.tree.map(close, step(value), costs_and_gradients(partial(loss, **{name: value}), x))
    assert len(traces) == 1
    with pytest.raises(TypeError, match=f"no derivative by {name}"):
        jax.grad(lambda value: loss(x, **{name: value}).sum())(0.1)


def test_a_schedule_outside_jit_is_compiled_once(caplog):
    first, second = jnp.float32(0.125), jnp.float32(0.25)
    plain(LOGITS, delay_penalty=first)
    with jax.log_compiles():
        costs = plain(LOGITS, delay_penalty=second)
    assert "Compiling" not in caplog.text
    close(costs, transduct.rnnt_loss(LOGITS, *INTEGERS, delay_penalty=0.25)[0])


def test_the_numpy_functions_name_any_traced_argument():
    def total(weight):
        return transduct.joint_rnnt_loss(*FLOATS[:2], weight, None, *INTEGERS, blank=0)[0].sum()

    with pytest.raises(TypeError, match=r"weight is being traced by JAX; use transduct\.jax"):
        jax.grad(total)(FLOATS[2])


@pytest.mark.parametrize(
    ("loss", "x"), [(tdt, LOGITS), (partial(joint, durations=DURATIONS), FLOATS[0])]
)
def test_omega_gives_the_gradient_of_the_loss_that_it_drew(loss, x):
    def step(key, omega):
        return costs_and_gradients(jax.checkpoint(partial(loss, omega=omega, key=key)), x)

    costs, gradients = jax.vmap(partial(step, omega=0.25))(jax.random.split(jax.random.key(0), 64))
    timed, untimed = step(None, 0), step(None, 1)
    is_untimed = np.isclose(costs[:, 0], untimed[0][0])
    assert 6 < is_untimed.sum() < 28
    for got, chosen in zip(gradients, is_untimed, strict=True):
        close(got, (untimed if chosen else timed)[1])


def test_dropout_follows_the_key():
    dropped = partial(joint, dropout=0.5)
    first, second = jax.random.key(0), jax.random.PRNGKey(1)
    assert np.array_equal(dropped(FLOATS[0], key=first), dropped(FLOATS[0], key=first))
    assert not np.allclose(dropped(FLOATS[0], key=first), dropped(FLOATS[0], key=second))
    with jax.enable_x64():
        x, loss = FLOATS[0].astype("f8"), jax.checkpoint(partial(dropped, key=first, tolerance=0))
        step = 1e-6 * np.random.default_rng(1).normal(size=x.shape)
        difference = (loss(x + step) - loss(x - step)).sum() / 2
        close(np.vdot(gradient(loss)(x), step), difference, atol=0)


@pytest.mark.parametrize("batched", [False, True])
def test_no_copy_of_the_logits(batched):
    logits = jax.ShapeDtypeStruct((3,) * batched + (2, 9, 5, 4000), "bfloat16")
    function = jax.vmap(gradient(plain)) if batched else gradient(plain)
    memory = jax.jit(function).lower(logits).compile().memory_analysis()
    assert memory.temp_size_in_bytes < logits.size / 10


@LOSSES
def test_other_derivatives_are_refused(loss, x):
    for second in jax.hessian(lambda y: loss(y).sum()), gradient(gradient(loss)):
        with pytest.raises(TypeError, match="_loss has no second derivative"):
            second(x)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(loss, (x,), (x,))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: plain(LOGITS[0, 0, 0]), ValueError, "logits has shape"),
        (lambda: plain(LOGITS[:1]), ValueError, "targets|logit"),
        (lambda: plain(LOGITS.astype("i4")), TypeError, "logits has dtype int32"),
        (lambda: plain(None), TypeError, "logits must be an array"),
        (lambda: plain(LOGITS, windows=WINDOWS[..., 0]), ValueError, "windows has shape"),
        (lambda: plain(LOGITS, topology="other"), ValueError, "topology is"),
        (lambda: plain(LOGITS, reduction="sum"), TypeError, "keyword argument 'reduction'"),
        (lambda: plain(LOGITS, clamp=jnp.sin(1.0)), TypeError, "clamp is traced"),
        (lambda: plain(LOGITS, delay_penalty=jnp.ones(2)), TypeError, "delay_penalty must be"),
        (lambda: rnnt_loss(LOGITS, *INTEGERS), TypeError, "blank"),
        (lambda: rnnt_loss(LOGITS, *INTEGERS, blank=9), ValueError, "blank is 9"),
        (lambda: tdt(LOGITS, omega=0.5), ValueError, "omega needs key"),
        (lambda: tdt(LOGITS, omega=0.5, key=3), TypeError, "key must be"),
        (lambda: joint(FLOATS[0], dropout=0.1), ValueError, "dropout needs key"),
        (lambda: joint(FLOATS[0], omega=1), ValueError, "omega needs durations"),
        (lambda: joint(FLOATS[0], sigma=jnp.sin(1.0)), ValueError, "sigma needs durations"),
        (lambda: joint(FLOATS[0][..., :5]), ValueError, "encoder_out|predictor_out"),
    ],
)
def test_bad_calls_fail_while_tracing(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


@pytest.mark.parametrize("frames", [10, 2**32 + 7])
@pytest.mark.parametrize(("loss", "floats"), [(rnnt_loss, [LOGITS]), (joint_rnnt_loss, FLOATS)])
def test_a_bad_length_is_named_or_nan(loss, floats, frames):
    bad = (*floats, INTEGERS[0], np.array([9, frames]), INTEGERS[2])
    with pytest.raises(
        (jax.errors.JaxRuntimeError, ValueError), match="logit_lengths: utterance 1"
    ):
        loss(*bad, blank=0).block_until_ready()
    close(loss(*bad, blank=0, validate=False), [loss(*floats, *INTEGERS, blank=0)[0], np.nan])
