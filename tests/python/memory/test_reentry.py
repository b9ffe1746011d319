"""The user's code runs with no lock of the allocator held."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import transduct

MIB = 1 << 20


def in_time(call):
    """The result of `call`, or a TimeoutError in place of a deadlock."""
    results = []
    thread = threading.Thread(target=lambda: results.append(call()), daemon=True)
    thread.start()
    thread.join(30)
    if not results:
        raise TimeoutError
    return results[0]


def test_the_collector_may_free_a_block_while_upstream_runs():
    def upstream(nbytes):
        kept.clear()
        gc.collect()
        return np.empty(nbytes, np.uint8)

    kept = []
    pool = transduct.Allocator(upstream=upstream)
    cycle = [pool.allocate(1000)]
    cycle.append(cycle)
    kept.append(cycle)
    del cycle
    block = in_time(lambda: pool.allocate(8 * MIB))
    assert pool.stats().allocated == block.nbytes


def test_an_array_of_upstream_may_call_the_allocator_as_it_dies():
    class Segment(bytearray):
        def __del__(self):
            seen.append(pool.stats().reserved)

    seen = []
    pool = transduct.Allocator(upstream=lambda nbytes: Segment(nbytes + 256))
    pool.allocate(1000).release()
    seen.clear()
    in_time(pool.trim)
    assert seen == [0]


def test_upstream_may_wait_for_a_thread_that_needs_upstream_too():
    def upstream(nbytes):
        if not others:
            others.append(None)
            others[0] = in_time(lambda: pool.allocate(4 * MIB))
        return np.empty(nbytes, np.uint8)

    others = []
    pool = transduct.Allocator(upstream=upstream)
    block = pool.allocate(8 * MIB)
    assert pool.stats().allocated == block.nbytes + others[0].nbytes == 12 * MIB


def test_threads_take_turns_at_upstream_and_keep_to_the_limit():
    def upstream(nbytes):
        inside.append(None)
        time.sleep(0.002)
        crowds.append(len(inside))
        inside.pop()
        return np.empty(nbytes, np.uint8)

    def attempt(_):
        try:
            return pool.allocate(4 * MIB)
        except MemoryError:
            return None

    inside, crowds = [], []
    pool = transduct.Allocator(limit=41 * MIB, upstream=upstream)
    with ThreadPoolExecutor(4) as threads:
        blocks = [block for block in threads.map(attempt, range(16)) if block]
    assert (len(blocks), max(crowds)) == (10, 1)
    assert pool.stats().peak_reserved <= 41 * MIB


def test_what_upstream_raises_leaves_the_limit_whole():
    failures = [KeyError("upstream")]

    def upstream(nbytes):
        if failures:
            raise failures.pop()
        return np.empty(nbytes, np.uint8)

    pool = transduct.Allocator(limit=5 * MIB, upstream=upstream)
    with pytest.raises(KeyError, match="upstream"):
        pool.allocate(4 * MIB)
    assert pool.allocate(4 * MIB).nbytes == 4 * MIB
