"""The Python front of send and receive. The protocol itself is tested in tests/comm."""

import contextlib
import gc
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import transduct

DTYPES = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "bool", "complex64", "complex128"),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn),
]


@pytest.fixture(scope="module")
def alone():
    with transduct.Communicator(0, 1, "/alone", timeout=20) as comm:
        yield comm


@pytest.fixture
def pair(tmp_path):
    with ThreadPoolExecutor(2) as threads:
        ranks = list(threads.map(lambda r: transduct.Communicator(r, 2, tmp_path, 20), (0, 1)))
    yield ranks
    for comm in ranks:
        comm.abort()


def loop_back(comm, sent, received, **keywords):
    with comm.group():
        comm.send(sent, 0, **keywords)
        comm.recv(received, 0, **keywords)
    return received


def test_properties(tmp_path):
    comm = transduct.Communicator(0, 1, tmp_path / "job", timeout=7, name="first")
    assert (comm.name, comm.rank, comm.size, comm.device, comm.timeout) == ("first", 0, 1, "cpu", 7)
    assert repr(comm) == "<transduct.Communicator 'first': rank 0 of 1 on cpu>"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7)])
def test_every_dtype_arrives_and_is_checked(alone, dtype, shape):
    sent = np.random.default_rng(0).integers(0, 9, shape).astype(dtype)
    assert np.array_equal(loop_back(alone, sent, np.zeros(shape, dtype), tag=-3), sent)
    other = np.int8 if sent.dtype == np.uint8 else np.uint8
    with pytest.raises(RuntimeError, match=f"{sent.size} {sent.dtype.name} .* sent"):
        loop_back(alone, sent, np.zeros(shape, other))


@st.composite
def strided(draw, shape, dtype):
    """A view of this shape into a larger array, which may be unaligned."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, -1, 2, -3])) for _ in shape]
    whole = [shape[axis] * abs(steps[axis]) for axis in order]
    offset = draw(st.sampled_from([0, 0, 1, 4]))
    size = int(np.prod(whole)) * np.dtype(dtype).itemsize
    base = np.random.default_rng(draw(st.integers(0, 9))).integers(0, 99, offset + size, np.uint8)
    array = base[offset:].view(dtype).reshape(whole).transpose(np.argsort(order))
    return base, array[tuple(slice(None, None, step) for step in steps)]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data(), arrays.array_shapes(max_dims=3, max_side=40), st.sampled_from("bhfdD"))
def test_strides_match_numpy(alone, data, shape, dtype):
    _, sent = data.draw(strided(shape, dtype))
    base, received = data.draw(strided(shape[::-1], dtype))
    before = base.copy()
    loop_back(alone, sent, received)
    after, base[:] = base.copy(), before
    received[...] = sent.reshape(received.shape)
    assert np.array_equal(after, base)


def test_other_frameworks_and_broadcasts_can_be_sent(alone):
    jnp = pytest.importorskip("jax.numpy")
    import torch

    row = np.arange(3, dtype=np.float32)
    expected = np.broadcast_to(row, (4, 3))
    weights = torch.tensor(row, requires_grad=True).expand(4, 3)
    for sent in (expected, jnp.array(expected), weights):
        assert np.array_equal(loop_back(alone, sent, torch.zeros(3, 4).T), expected)
    with pytest.raises(TypeError, match="JAX"):
        alone.recv(jnp.zeros(3), 0)
    with pytest.raises(ValueError, match="broadcast"):
        alone.recv(weights, 0)
    with pytest.raises(TypeError, match="dense"):
        alone.send(weights.detach().to_sparse(), 0)


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "words"),
    [
        (([1, 2], 1), {}, TypeError, "array must be an array"),
        ((np.zeros(2), 2), {}, ValueError, "source is rank 2"),
        ((np.zeros(2), 0), {}, ValueError, "group"),
        ((np.zeros(2), 1.0), {}, TypeError, "source must be an integer"),
        ((np.zeros(2), 1), {"tag": 2**31}, ValueError, "tag"),
        ((np.zeros(2), 1, 0), {}, TypeError, "stream"),
        ((np.zeros(2, object), 1), {}, TypeError, "dtype object"),
        ((np.zeros(2, np.longdouble), 1), {}, TypeError, "float128"),
        ((np.zeros(2, ml_dtypes.int4), 1), {}, TypeError, "int4"),
        ((np.zeros(2, ">f4"), 1), {}, TypeError, "byte order"),
        ((np.zeros(2, "i1,f4")["f1"], 1), {}, ValueError, "strides"),
        ((np.frombuffer(b"12345678"), 1), {}, ValueError, "read-only"),
    ],
)
def test_bad_arguments_leave_it_usable(pair, arguments, keywords, error, words):
    pair[1].send(np.array([5.0]), 0)
    with pytest.raises(error, match=words):
        pair[0].recv(*arguments, **keywords)
    pair[0].recv(received := np.zeros(1), 1)
    assert received == 5


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="all of rank, size and rendezvous"):
        transduct.Communicator(0, 1)
    with pytest.raises(TypeError, match="rendezvous"):
        transduct.Communicator(0, 1, 29500)
    with pytest.raises(ValueError, match="timeout"):
        transduct.Communicator(0, 1, "/a", timeout=float("nan"))
    with pytest.raises(ValueError, match="device"):
        transduct.Communicator(0, 1, "/a", device="tpu")


def test_strided_arrays_are_read_in_stream_order_and_kept_alive(pair):
    stream, go = transduct.Stream(), threading.Event()
    sent = np.zeros((600, 500))
    alive = weakref.ref(sent)
    stream.launch(go.wait)
    stream.launch(lambda: alive().fill(3))
    pair[0].send(sent.T, 1, stream)
    del sent
    gc.collect()
    go.set()
    pair[1].recv(received := np.zeros((500, 600)), 0)
    stream.synchronize()
    pair[0].check()
    assert (received == 3).all()
    assert alive() is None


def test_a_group_that_raises_queues_nothing(pair):
    with pair[0].group():
        with pytest.raises(KeyError), pair[0].group():
            pair[0].send(np.array([1]), 1)
            raise KeyError
        with pair[0].group():
            pair[0].send(np.array([2]), 1)
    pair[1].recv(received := np.array([0]), 0)
    assert received == 2


def test_a_group_whose_arrays_overlap_queues_nothing(pair):
    array = np.zeros(2_000_000)
    with pytest.raises(ValueError, match=r"send to rank 1 .* overlap"), pair[0].group():
        pair[0].send(array[:-1], 1)
        pair[0].recv(array[1:], 1)
    with pytest.raises(ValueError, match="overlap"), pair[0].group():
        pair[0].send(np.zeros(1), 0)
        pair[0].recv(array[:1], 0)
        pair[0].recv(array[:1], 1)
    pair[0].send(np.array([7]), 1)
    pair[1].recv(received := np.array([0]), 0)
    assert received == 7


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.data(), arrays.array_shapes(max_dims=3, max_side=4))
def test_overlap_is_what_numpy_finds(alone, data, shape):
    base = np.arange(12**3, dtype=np.int16).reshape(12, 12, 12)

    def view():
        steps = [data.draw(st.sampled_from([1, -1, 2, -2, 3])) for _ in range(3)]
        starts = [data.draw(st.integers(0, 1)) for _ in range(3)]
        turned = base.transpose(data.draw(st.permutations(range(3))))
        for start, step, extent in zip(starts, steps, (*shape, 1, 1), strict=False):
            turned = np.moveaxis(turned[start :: abs(step)][:extent][:: np.sign(step)], 0, -1)
        return turned

    sent, received = view(), view()
    if np.shares_memory(sent, received):
        with pytest.raises(ValueError, match="overlap"):
            loop_back(alone, sent, received)
    else:
        assert np.array_equal(loop_back(alone, sent, received), sent)


def test_queued_work_may_hold_the_last_reference(tmp_path):
    with ThreadPoolExecutor(2) as threads:
        ranks = list(threads.map(lambda r: transduct.Communicator(r, 2, tmp_path, 20), (0, 1)))
    stream, go = transduct.Stream(), threading.Event()
    stream.launch(lambda held=ranks[1]: go.wait(60))
    ranks.pop().send(np.arange(1_000_000), 0, stream)
    go.set()
    ranks[0].recv(received := np.zeros(1_000_000, int), 1)
    stream.synchronize()
    assert np.array_equal(received, np.arange(1_000_000))
    with pytest.raises(RuntimeError, match="rank 1 has closed"):
        ranks[0].recv(received, 1)


def test_a_queued_failure_is_raised_once(pair):
    stream = transduct.Stream()
    for report in (stream.synchronize, pair[1].check, pair[1].close):
        pair[0].send(np.zeros(35, np.float32), 1)
        pair[1].recv(np.zeros(36, np.float32), 0, stream)
        stream.record().synchronize()
        with pytest.raises(RuntimeError, match=r"rank 0.* 35 float32 .* 36 float32"):
            report()
        stream.synchronize()


def test_a_signal_interrupts_a_blocking_call(pair):
    def interrupt(*_):
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGUSR1, interrupt)
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(KeyboardInterrupt):
        pair[0].recv(np.zeros(1), 1)
    signal.signal(signal.SIGUSR1, previous)
    with pytest.raises(RuntimeError, match="rank 0"):
        pair[1].recv(np.zeros(1), 0)


def held_by_this_process():
    """Descriptors, and mappings of our shared memory."""
    gc.collect()
    mappings = Path("/proc/self/maps").read_text().count("memfd:transduct")
    return len(os.listdir("/proc/self/fd")), mappings


@pytest.mark.parametrize("ending", ["close", "abort", "with", "exception", "timeout"])
def test_an_ended_communicator_holds_nothing(tmp_path, ending):
    stream, before = transduct.Stream(), held_by_this_process()
    timeout = 1 if ending == "timeout" else 20
    with ThreadPoolExecutor(2) as threads:
        ranks = list(threads.map(lambda r: transduct.Communicator(r, 2, tmp_path, timeout), (0, 1)))
        ranks[0].send(np.ones(3), 1, stream)
        ranks[1].recv(np.zeros(3), 0)
        blocked = threads.submit(ranks[1].recv, np.zeros(3), 0)
        if ending == "timeout":
            assert "timed out" in str(blocked.exception(30))
        for comm in reversed(ranks):
            if ending in ("with", "exception"):
                with contextlib.suppress(KeyError), comm:
                    if ending == "exception":
                        raise KeyError
            else:
                comm.abort() if ending == "abort" else comm.close()
        assert isinstance(blocked.exception(30), RuntimeError)
    stream.synchronize()
    assert held_by_this_process() == before
    assert [comm.rank for comm in ranks] == [0, 1]
    with pytest.raises(RuntimeError, match=r"closed|aborted"):
        ranks[0].send(np.ones(3), 1)


def test_a_meeting_that_failed_holds_nothing(tmp_path):
    before = held_by_this_process()
    with pytest.raises(RuntimeError, match="timed out") as still_referenced:
        transduct.Communicator(0, 2, tmp_path, 0.05)
    assert held_by_this_process() == before, still_referenced
