import gc
import subprocess
import sys

import numpy as np
import pytest

import transduct

MIB = 1 << 20


def allocated():
    gc.collect()
    return transduct.default_allocator().stats().allocated


def test_numpy_out_of_memory_does_not_wait_with_the_gil():
    script = """
import resource, threading, numpy as np, pytest, transduct
stream, gate = transduct.Stream(), threading.Event()
stream.launch(gate.wait)
transduct.default_allocator().allocate(1000, stream).release(stream)
resource.setrlimit(resource.RLIMIT_AS, (1 << 38, 1 << 38))
with transduct.hooks.install_numpy(), pytest.raises(MemoryError):
    np.empty(1 << 40, np.uint8)
gate.set()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_numpy_arrays_come_from_the_pool():
    before = allocated()
    with transduct.hooks.install_numpy():
        np.full(MIB, 255, np.uint8)
        zeros, grown = np.zeros(MIB, np.uint8), np.arange(10)
        grown.resize(1000, refcheck=False)
        with pytest.raises(MemoryError):
            np.empty(2**60, np.uint8)
    assert not zeros.any()
    assert grown[:11].tolist() == [*range(10), 0]
    inside = allocated()
    assert inside - before >= MIB + 8000
    outside = np.ones(MIB)
    assert (allocated(), outside.sum()) == (inside, MIB)
    del zeros, grown
    assert allocated() - before < 4096


def test_numpy_arrays_keep_their_contents_at_every_size():
    rng, before = np.random.default_rng(0), allocated()
    values = rng.integers(1, 256, 40 * MIB, np.uint8)
    with transduct.hooks.install_numpy():
        array = values[:100].copy()
        for size in [*(2 ** rng.uniform(0, 25, 40)).astype(int), 9 * MIB, 40 * MIB, 5 * MIB, 1]:
            kept = min(size, array.size)
            array.resize(size, refcheck=False)
            assert np.array_equal(array[:kept], values[:kept])
            assert not array[kept:].any()
            array[:] = values[:size]
            np.full(size, 255, np.uint8)
            assert not np.zeros(size, np.uint8).any()
    assert allocated() - before < 4096


def run(program):
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr


def test_pytorch_accepts_the_hook():
    torch = pytest.importorskip("torch")
    if not (torch.backends.cuda.is_built() and transduct._core.built_with_cuda()):
        with pytest.raises(RuntimeError, match="CUDA builds"):
            transduct.hooks.install_torch()
        return
    run("""
import torch, transduct
transduct.hooks.install_torch()
assert torch.cuda.get_allocator_backend() == "pluggable"
""")


@pytest.mark.gpu
def test_pytorch_honours_record_stream():
    run("""
import pytest, torch, transduct
transduct.hooks.install_torch()
side, tensor = torch.cuda.Stream(), torch.ones(1 << 22, device="cuda")
pool = transduct.default_allocator("cuda")
assert pool.stats().allocated == 1 << 24
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    torch.cuda._sleep(10**9)
    total = tensor.sum()
tensor.record_stream(side)
del tensor
torch.zeros(1 << 22, device="cuda")
torch.cuda.synchronize()
assert total.item() == 1 << 22
assert torch.empty(0, device="cuda").numel() == 0
with pytest.raises(RuntimeError, match="out of memory"):
    torch.empty(1 << 42, device="cuda")
torch.cuda.empty_cache()
assert pool.stats().reserved < 1 << 24
""")


@pytest.mark.gpu
def test_pytorch_copies_between_devices():
    if transduct._core.cuda_device_count() < 2:
        pytest.skip("it needs two devices")
    run("""
import torch, transduct
transduct.hooks.install_torch()
values = torch.arange(1 << 22).view(1 << 11, -1)
assert torch.equal(values.cuda(0).t()[::2].cuda(1).cpu(), values.t()[::2])
""")


@pytest.mark.gpu
def test_cupy_allocates_on_the_current_stream():
    pytest.importorskip("cupy")
    run("""
import cupy, transduct
transduct.hooks.install_cupy()
with cupy.cuda.Stream() as stream:
    array = cupy.ones(1 << 20, cupy.uint8)
    stats = transduct.default_allocator("cuda").stream_stats()[transduct.Stream.wrap(stream).id]
    assert stats.allocated == int(array.sum()) == 1 << 20
del array
assert transduct.default_allocator("cuda").stats().allocated == 0
""")
