import collections
import gc
import pickle
import pickletools
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import transduct
from transduct import _core

MIB = 1 << 20


def held_up(stream):
    gate = threading.Event()
    stream.launch(lambda: gate.wait(10))
    return gate


def test_released_block_stays_intact_for_queued_work():
    pool, a, b = transduct.Allocator(), transduct.Stream(), transduct.Stream()
    gate, seen = held_up(b), []
    block = pool.allocate(1000, a)
    a.launch(lambda: np.from_dlpack(block).fill(7))
    block.share(b)
    b.wait(a.record())
    b.launch(lambda: seen.append(np.from_dlpack(block).copy()))
    block.release(a)
    block.release(b)
    other = pool.allocate(1000, a)
    a.launch(lambda: np.from_dlpack(other).fill(9))
    a.synchronize()
    assert pool.stream_stats()[b.id].borrowed == pool.stats().pending == 1024
    gate.set()
    b.synchronize()
    np.testing.assert_array_equal(seen[0], np.full(1000, 7, np.uint8), strict=True)
    stats = pool.stats()
    assert (stats.allocated, stats.peak_allocated, stats.pending) == (1024, 1024, 0)
    assert (stats.local_recycles, stats.borrow_recycles, stats.homecomings) == (1, 1, 1)


def test_array_keeps_its_block_and_allocator_alive():
    array = np.from_dlpack(transduct.Allocator().allocate(MIB))
    gc.collect()
    array[:] = 3
    assert array.sum() == 3 * MIB


def test_deleted_block_releases_every_reference():
    pool, a, b = transduct.Allocator(), transduct.Stream(), transduct.Stream()
    block = pool.allocate(256, a)
    block.share(b)
    block.share(b)
    block.detach(a)
    del a, block
    assert pool.stats().allocated == 0


def test_queued_work_may_drop_the_allocator():
    stream = transduct.Stream()
    gate, seen = held_up(stream), []
    stream.launch(lambda b=transduct.Allocator().allocate(8, stream): seen.append(b.nbytes))  # noqa: B008
    stream.launch(lambda: seen.append("later"))
    gate.set()
    stream.synchronize()
    assert seen == [8, "later"]


def test_zero_bytes_need_no_memory():
    pool = transduct.Allocator(limit=0)
    block = pool.allocate(0, transduct.Stream())
    assert np.from_dlpack(block).shape == (0,)
    assert pool.stats().reserved == 0


def test_limit_waits_for_python_work():
    pool, a = transduct.Allocator(limit=MIB), transduct.Stream()
    a.launch(lambda: next(None for _ in range(10**7) if pool.stats().waits))
    pool.allocate(MIB, a).release(a)
    assert pool.allocate_direct(MIB).nbytes == pool.stats().peak_reserved == MIB


def test_bad_input_leaves_the_pool_usable():
    pool, a, b = transduct.Allocator(limit=MIB), transduct.Stream(), transduct.Stream()
    stale = pool.allocate(100, a)
    stale.release(a)
    kept = pool.allocate(100, a)
    np.from_dlpack(kept).fill(5)
    for call, error, words in [
        (lambda: stale.release(a), ValueError, "double release"),
        (lambda: stale.share(b), ValueError, "stale"),
        (lambda: np.from_dlpack(stale), ValueError, "released"),
        (lambda: kept.release(b), ValueError, "no reference"),
        (lambda: kept.release(0), TypeError, "stream"),
        (lambda: pool.allocate(-1), ValueError, "nbytes"),
        (lambda: pool.allocate(1.5), TypeError, "nbytes"),
        (lambda: pool.allocate(2**70), MemoryError, "2\\^46"),
        (lambda: pool.allocate(MIB), MemoryError, f"limit of {MIB}"),
        (lambda: pool.adopt(np.zeros((4, 4))[:, 0]), TypeError, "contiguous"),
        (lambda: pool.adopt(b"fixed"), TypeError, "writable"),
        (lambda: pool.start_recording(0), ValueError, "max_records"),
        (lambda: transduct.Allocator(limit=-1), ValueError, "limit"),
        (lambda: transduct.Allocator(upstream=1), TypeError, "upstream"),
        (
            lambda: transduct.Allocator(upstream=lambda n: bytearray(1)).allocate(9),
            ValueError,
            "gave",
        ),
        (lambda: transduct.Allocator(upstream=lambda n: None).allocate(9), MemoryError, "9 bytes"),
    ]:
        with pytest.raises(error, match=words):
            call()
    np.from_dlpack(pool.allocate(MIB // 2)).fill(0)
    assert (np.from_dlpack(kept) == 5).all()


def test_adopted_array_lives_until_its_uses_are_complete():
    pool, stream, deleted = transduct.Allocator(), transduct.Stream(), []
    array, gate = np.zeros(100, np.float32), held_up(stream)
    block = pool.adopt(array, stream, deleter=lambda: deleted.append(1))
    assert (block.ptr, block.nbytes) == (array.ctypes.data, 400)
    alive = weakref.ref(array)
    del array
    block.release(stream)
    assert (pool.stats().adopted, deleted, alive() is None) == (400, [], False)
    gate.set()
    stream.synchronize()
    assert (pool.stats().adopted, deleted, alive()) == (0, [1], None)


def test_upstream_arrays_are_dropped_when_idle():
    made = weakref.WeakValueDictionary()
    pool = transduct.Allocator(upstream=lambda n: made.setdefault(n, np.empty(n, np.uint8)))
    for size in (4 * MIB, 8 * MIB):
        block = pool.allocate(size)
        (segment,) = made.values()
        assert 0 <= block.ptr - segment.ctypes.data <= segment.nbytes - size
        del block, segment
    pool.trim()
    assert not made


def recorded_pool():
    pool, a, b = transduct.Allocator(), transduct.Stream(), transduct.Stream()
    blocks = [pool.allocate(3 * MIB, a)]
    blocks[0].share(b)
    pool.start_recording()
    for size in (5 * MIB, 1000, 9 * MIB, 0, 20 * MIB):
        blocks.append(pool.allocate(size, b))
        blocks[-1].share(a)
        blocks[-1].detach(b)
        del blocks[-2 if size > MIB else -1]
    with pytest.raises(MemoryError):
        pool.allocate(2**64)
    pool.trim()
    return pool, blocks


def test_records_balance():
    pool, blocks = recorded_pool()
    for _ in range(2):
        nbytes, references = collections.Counter(), collections.Counter()
        for record in pool.records():
            nbytes[record.action] += record.nbytes
            change = {"allocate": 1, "share": 1, "release": -1}.get(record.action, 0)
            references[record.stream, record.address] += change
        assert nbytes["allocate"] - nbytes["free"] == pool.stats().allocated
        assert nbytes["reserve"] - nbytes["unreserve"] == pool.stats().reserved
        assert min(references.values()) == 0
        assert references.total() == 2 * len(blocks)
        blocks.clear()
    pool.start_recording(2)
    pool.allocate(1)
    pool.stop_recording()
    pool.allocate(2)
    assert [record.action for record in pool.records()] == ["release", "free"]


def test_pytorch_reads_the_snapshot(tmp_path):
    viewer = pytest.importorskip("torch.cuda._memory_viz")
    pool, blocks = recorded_pool()
    pool.dump_snapshot(tmp_path / "memory.pickle")
    snapshot = pickle.loads((tmp_path / "memory.pickle").read_bytes())
    assert sum(segment["total_size"] for segment in snapshot["segments"]) == pool.stats().reserved
    live = [b for s in snapshot["segments"] for b in s["blocks"] if b["state"] != "inactive"]
    assert [(b["address"], b["size"]) for b in live] == [(blocks[0].ptr, 20 * MIB)]
    assert "total_allocated: 20.0MiB" in viewer.segsum(snapshot)
    assert "9.0MiB" in viewer.trace(snapshot)


def test_a_long_snapshot_keeps_to_what_the_viewer_reads(tmp_path):
    pool = transduct.Allocator()
    pool.start_recording()
    blocks = [pool.allocate(256) for _ in range(3000)]
    pool.dump_snapshot(tmp_path / "memory.pickle")
    contents = (tmp_path / "memory.pickle").read_bytes()
    # The viewer also knows APPENDS, but its stack overflows if that has many items.
    known = "PROTO STOP EMPTY_DICT MARK SETITEMS EMPTY_LIST APPEND LONG1 BINUNICODE BINPUT BINGET"
    assert {code.name for code, _, _ in pickletools.genops(contents)} <= set(known.split())
    (trace,) = pickle.loads(contents)["device_traces"]
    assert [x["addr"] for x in trace if x["action"] == "alloc"] == [x.ptr for x in blocks]


def test_the_losss_buffers_come_from_the_default_allocator():
    gc.collect()
    transduct.trim()
    before = transduct.default_allocator().stats()
    for size in range(40, 80, 4):
        array = _core.host_bytes(size * MIB)
        assert transduct.default_allocator().stats().allocated == before.allocated + size * MIB
        del array
    assert transduct.default_allocator().stats().reserved <= before.reserved + 1.25 * 76 * MIB
    transduct.trim()
    assert transduct.default_allocator().stats().reserved == before.reserved


def test_example():
    example = Path(__file__).parents[3] / "examples" / "producer_consumer.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert "100 of 100 batches intact" in done.stdout


def test_exit_is_clean_with_live_blocks():
    program = """
import time, numpy as np, transduct
transduct.hooks.install_numpy()
pool, stream = transduct.Allocator(upstream=bytearray), transduct.Stream()
block, adopted = pool.allocate(100, stream), pool.adopt(np.ones(9), stream)
stream.launch(lambda: time.sleep(0.05) or print(len(np.from_dlpack(block))))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=30)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"100\n", b"")


@pytest.mark.gpu
def test_cuda_blocks_stay_intact_across_streams_and_page_moves():
    import torch

    pool, sides = transduct.Allocator("cuda"), [torch.cuda.Stream(), torch.cuda.Stream()]
    streams, fences, sums = [transduct.Stream.wrap(side) for side in sides], [], []
    sizes = [(20 + 4 * i) * MIB for i in range(12)]
    for i, size in enumerate(sizes):
        writer, reader = streams[0], streams[i % 3 == 2]
        block = pool.allocate(size, writer)
        fences.append(pool.allocate(MIB, writer))
        with torch.cuda.stream(sides[0]):
            torch.cuda._sleep(10**7)
            tensor = torch.from_dlpack(block).fill_(i + 1)
        block.share(reader)
        reader.wait(writer.record())
        with torch.cuda.stream(sides[i % 3 == 2]):
            sums.append(tensor.sum())
        block.release(writer)
        block.release(reader)
    torch.cuda.synchronize()
    assert [int(total) for total in sums] == [(i + 1) * size for i, size in enumerate(sizes)]
    fences.clear()
    pool.trim()
    assert pool.stats().reserved == 0
    with pytest.raises(MemoryError):
        pool.allocate(2**42)


@pytest.mark.parametrize("trims", [False, True])
def test_two_blocks_fill_the_limit(trims):
    pool = transduct.Allocator(limit=256 << 20)
    first = pool.allocate(1 << 20)
    if trims:
        pool.trim()
    assert first.nbytes + pool.allocate(255 << 20).nbytes == pool.stats().reserved


def test_trim_strands_no_part_of_a_page():
    pool, blocks = transduct.Allocator(), []
    for _ in range(16):
        blocks.append(pool.allocate(9 << 18))
        pool.trim()
    assert pool.stats().reserved == pool.stats().allocated == 36 << 20
