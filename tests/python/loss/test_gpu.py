"""What only a real GPU can show. The values themselves are in test_contract.py."""

import pytest
import torch

import transduct
from lattices import assert_close, expected, random_batch
from transduct.torch import rnnt_loss

pytestmark = pytest.mark.gpu
SHAPES = [(20, 7), (13, 40)]


def step(batch, **options):
    leaf = batch.logits.detach().requires_grad_()
    costs = rnnt_loss(leaf, *batch.integers, 0, reduction="none", **options)
    return costs, torch.autograd.grad(costs.sum(), leaf)[0]


def test_runs_on_the_current_stream_without_waiting():
    batch = random_batch(SHAPES, 50, "cuda")
    wanted, values = expected(batch), batch.logits.clone()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step(batch, validate=False)  # Loading a kernel and growing the allocator may both wait.
        batch.logits.zero_()
        torch.cuda._sleep(10**9)
        batch.logits.copy_(values)
        got = step(batch, validate=False)
        assert not torch.cuda.current_stream().query()
        assert_close(*got, wanted)


@pytest.mark.parametrize("validate", [False, True])
def test_step_replays_from_a_graph(validate):
    batch, other = (random_batch(shapes, 50, "cuda") for shapes in (SHAPES, SHAPES[::-1]))
    step(batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step(batch, validate=validate)
    for name, tensor in vars(other).items():
        getattr(batch, name).copy_(tensor)
    graph.replay()
    assert_close(*got, expected(other))


def test_memory_is_pytorchs_and_one_gradient():
    batch = random_batch([(100, 49)], 1000, "cuda")
    for inplace, gradients in (False, 1), (True, 0):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(batch, inplace=inplace)
        extra = torch.cuda.max_memory_allocated() - before - gradients * batch.logits.nbytes
        assert 0 < extra < 2**21  # PyTorch rounds a large block up by as much as 1 MiB.


def test_runs_on_the_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    batch = random_batch(SHAPES, 50, "cuda:1")
    got = step(batch)
    assert got[1].device.index == 1 and torch.cuda.current_device() == 0
    assert_close(*got, expected(batch))


def test_device_integers_beside_host_logits_are_refused():
    batch = random_batch(SHAPES)
    with pytest.raises(ValueError, match="targets is on cuda:0"):
        rnnt_loss(batch.logits, batch.targets.cuda(), batch.frames, batch.labels)


def test_cupy():
    cupy = pytest.importorskip("cupy")
    batch = random_batch(SHAPES, 50)
    with cupy.cuda.Stream(non_blocking=True):
        got = transduct.rnnt_loss(
            *(cupy.asarray(x.numpy()) for x in (batch.logits, *batch.integers))
        )
        assert_close(*(torch.from_numpy(array.get()) for array in got), expected(batch))


def test_jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    batch = random_batch(SHAPES, 50)
    got = transduct.rnnt_loss(
        *(jax.numpy.asarray(x.numpy()) for x in (batch.logits, *batch.integers))
    )
    assert_close(*(torch.from_dlpack(array) for array in got), expected(batch))
