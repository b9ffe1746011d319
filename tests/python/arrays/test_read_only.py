"""Read-only arrays are read and never written, and results are writable. Needs only NumPy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import transduct

HAS_DLPACK_1 = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
needs_dlpack_1 = pytest.mark.skipif(not HAS_DLPACK_1, reason="NumPy exports no versioned capsule")
INTEGERS = np.array([[1, 2]]), np.array([3]), np.array([2])


class Producer:
    """Another library's array."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class VersionedOnly(Producer):
    def __dlpack__(self, *, max_version=None, **options):
        if max_version is None:
            raise BufferError("only versioned capsules are exported")
        return self.array.__dlpack__(max_version=max_version, **options)


class Unversioned(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class RefusesVersions(Producer):
    def __dlpack__(self, *, stream=None, max_version=None):
        if max_version is not None:
            raise NotImplementedError("max_version is not supported")
        return self.array.__dlpack__()


def frozen(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f4")


VERSIONED = [pytest.param(kind, marks=needs_dlpack_1) for kind in (Producer, VersionedOnly)]
READ_ONLY = pytest.mark.parametrize("wrap", [np.asarray, *VERSIONED])
WRITABLE = pytest.mark.parametrize("wrap", [np.asarray, Unversioned, RefusesVersions, *VERSIONED])


@pytest.fixture
def ranks(tmp_path):
    def meet(rank):
        return transduct.Communicator(rank, 2, rendezvous=str(tmp_path / "meeting"))

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(meet, range(2))
        yield first, second, pool
        list(pool.map(transduct.Communicator.close, (first, second)))


@READ_ONLY
def test_the_losses_read_them_and_give_writable_results(wrap):
    def results(form):
        plain = transduct.rnnt_loss(*map(form, (normal(1, 3, 3, 5), *INTEGERS)))
        floats = normal(1, 3, 4), normal(1, 3, 4), normal(5, 4), normal(5)
        loss, gradients = transduct.joint_rnnt_loss(*map(form, (*floats, *INTEGERS)), blank=0)
        return *plain, loss, *gradients

    got = results(lambda array: wrap(frozen(array)))
    assert all(map(np.array_equal, got, results(np.asarray)))
    assert all(array.flags.writeable for array in got)


@READ_ONLY
def test_they_are_refused_as_out(wrap):
    out = frozen(np.zeros((1, 3, 3, 5), "f4"))
    with pytest.raises(ValueError, match=r"out (is read-only|must be writeable)"):
        transduct.rnnt_loss(normal(1, 3, 3, 5), *INTEGERS, out=wrap(out))
    assert not out.any()


@WRITABLE
def test_writable_arrays_are_taken_as_out(wrap):
    logits, out = normal(1, 3, 3, 5), np.zeros((1, 3, 3, 5), "f4")
    transduct.rnnt_loss(logits, *INTEGERS, out=wrap(out))
    assert np.array_equal(out, transduct.rnnt_loss(logits, *INTEGERS)[1])


@READ_ONLY
def test_they_are_sent_but_not_received_into(wrap, ranks):
    sender, receiver, pool = ranks
    message, target = frozen(normal(4, 6))[:, ::2], np.zeros((4, 3), "f4")
    with pytest.raises(ValueError, match="recv: array is read-only"):
        receiver.recv(wrap(frozen(target)), 0)
    sent = pool.submit(sender.send, wrap(message), 1)
    receiver.recv(wrap(target), 0)
    sent.result()
    assert np.array_equal(target, message)


def test_block_is_a_writable_numpy_array():
    block = transduct.Allocator().allocate(64)
    np.asarray(block).fill(7)
    assert np.from_dlpack(block).tolist() == [7] * 64
