"""`transduct.rnnt_loss` on NumPy and JAX arrays."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import transduct
import transduct.torch
from lattices import assert_close, expected, random_batch
from transduct._cli.bench.reference import reference_loss


def arrays(batch):
    return [tensor.numpy() for tensor in (batch.logits, *batch.integers)]


def unaligned(array):
    result = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMS = [
    np.ascontiguousarray,
    np.asfortranarray,
    lambda array: np.flip(np.flip(array).copy()),
    lambda array: np.repeat(array, 2, -1)[..., ::2],
    lambda array: array.astype(array.dtype.newbyteorder()),
    unaligned,
    read_only,
]


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    shapes=st.lists(st.tuples(st.integers(1, 8), st.integers(0, 18)), min_size=1, max_size=3),
    symbols=st.integers(3, 150),
    dtype=st.sampled_from([torch.float16, torch.float32, torch.float64]),
    packed=st.booleans(),
    forms=st.lists(st.sampled_from(FORMS), min_size=4, max_size=4),
)
def test_any_form_gives_the_bits_of_clean_input(shapes, symbols, dtype, packed, forms):
    batch = random_batch(shapes, symbols, dtype=dtype)
    costs, gradient = expected(batch)
    if packed:
        batch.logits, gradient = batch.pack(batch.logits), batch.pack(gradient)
    clean = transduct.rnnt_loss(*arrays(batch))
    assert clean[0].dtype == clean[1].dtype == ("f8" if dtype == torch.float64 else "f4")
    assert_close(*map(torch.from_numpy, clean), (costs, gradient))
    got = transduct.rnnt_loss(*(form(x) for form, x in zip(forms, arrays(batch), strict=True)))
    assert all(map(np.array_equal, got, clean))


def test_benchmarks_reference_agrees_with_autograd():
    batch = random_batch([(7, 4)], dtype=torch.float64)
    cost, gradient = reference_loss(batch.logits[0].numpy(), batch.targets[0].numpy(), 0)
    wanted = expected(batch)
    assert cost == pytest.approx(wanted[0].item(), rel=1e-13)
    np.testing.assert_allclose(gradient, wanted[1][0], atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64])
def test_out(dtype):
    logits, *integers = arrays(random_batch([(5, 3), (2, 1)], 20))
    logits = logits.astype(dtype)
    wanted = transduct.rnnt_loss(logits, *integers)[1]
    for out in np.empty(logits.shape, np.float32, order="F"), logits:
        assert transduct.rnnt_loss(logits, *integers, out=out)[1] is out
        assert np.array_equal(out, wanted.astype(out.dtype))


def test_a_negated_view_is_read_but_not_written():
    batch = random_batch([(5, 3), (2, 1)])
    logits = batch.logits.detach()
    negated = torch.complex(logits, -logits).conj().imag
    wanted = transduct.rnnt_loss(logits, *batch.integers, blank=0)
    torch.testing.assert_close(transduct.rnnt_loss(negated, *batch.integers, blank=0), wanted)
    targets, *lengths = batch.integers
    beside_numpy = transduct.rnnt_loss(logits.numpy(), torch._neg_view(-targets), *lengths, blank=0)
    np.testing.assert_allclose(beside_numpy[0], wanted[0], rtol=1e-6)
    with pytest.raises(ValueError, match="out is a negated view"):
        transduct.rnnt_loss(logits, *batch.integers, out=negated)
    negated.requires_grad_()
    loss = transduct.torch.rnnt_loss(
        negated, *batch.integers, blank=0, reduction="sum", inplace=True
    )
    torch.testing.assert_close(torch.autograd.grad(loss, negated)[0], wanted[1])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_in_jax_out(jax, dtype):
    logits, *integers = arrays(random_batch([(5, 3), (2, 1)]))
    given = jax.numpy.asarray(logits, dtype), *map(jax.numpy.asarray, integers)
    got = transduct.rnnt_loss(*given)
    assert all(isinstance(array, jax.Array) for array in got)
    assert all(map(np.array_equal, got, transduct.rnnt_loss(np.asarray(given[0]), *integers)))
    with pytest.raises(TypeError, match="out must be"):
        transduct.rnnt_loss(*given, out=given[0])
    with pytest.raises(TypeError, match=r"use transduct\.jax"):
        jax.jit(transduct.rnnt_loss)(*given)


def test_jax_float64(jax):
    logits, *integers = arrays(random_batch([(5, 3)], dtype=torch.float64))
    with jax.enable_x64():
        loss, gradient = transduct.rnnt_loss(jax.numpy.asarray(logits), *integers)
        assert loss.dtype == gradient.dtype == np.float64


def test_lists_and_other_frameworks_integers():
    logits = np.zeros((1, 3, 1, 5), np.float32)
    for targets, frames in ([[]], [3]), (torch.zeros(1, 0).int(), torch.tensor([3])):
        assert transduct.rnnt_loss(logits, targets, frames, (0,))[0] == pytest.approx(4.828314)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": np.zeros((1, 3, 3, 5), np.int32)}, TypeError, "logits has dtype int32"),
        ({"logits": np.zeros((1, 3, 3, 5), complex)}, TypeError, "logits has dtype complex128"),
        ({"logits": np.zeros((3, 3, 5))}, ValueError, r"logits has shape \[3, 3, 5\]"),
        ({"logits": np.zeros((8, 5))}, ValueError, "8 rows.*need 9"),
        ({"logits": None}, TypeError, "logits must be an array"),
        ({"targets": [1, 1]}, ValueError, "targets has shape"),
        ({"targets": [[1, 1], [1]]}, ValueError, "targets has rows of different lengths"),
        ({"logit_lengths": [1.0]}, TypeError, "logit_lengths has dtype float64"),
        ({"blank": 5}, ValueError, "blank is 5"),
        ({"blank": 2**70}, ValueError, "blank is"),
        ({"blank": 0.0}, TypeError, "blank must be an integer"),
        ({"clamp": "1"}, TypeError, "clamp must be a number"),
        ({"clamp": np.nan}, ValueError, "clamp"),
        ({"out": np.zeros((1, 3, 3, 5))}, TypeError, "out.*float64"),
        ({"out": np.zeros((1, 3, 3, 4), "f4")}, ValueError, "out.*shape"),
        ({"out": read_only(np.zeros((1, 3, 3, 5), "f4"))}, ValueError, "out must be writeable"),
    ],
)
def test_bad_input_is_named(change, error, message):
    good = {"logits": np.zeros((1, 3, 3, 5), "f4"), "targets": [[1, 1]], "logit_lengths": [3]}
    with pytest.raises(error, match=message):
        transduct.rnnt_loss(**{**good, "target_lengths": [2], **change})


def test_impossible_gradient_is_a_memory_error():
    logits = np.broadcast_to(np.float32(0), (1, 2**20, 2**10, 2**20))
    with pytest.raises(MemoryError, match="bytes"):
        transduct.rnnt_loss(logits, [[1]], [1], [1])
