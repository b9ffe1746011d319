"""A producer stream feeds a consumer stream from one pool, with no wait on the host."""

from collections import deque
from functools import partial

import numpy as np

import transduct

BATCHES, DEPTH = 100, 4

producer, consumer = transduct.Stream(), transduct.Stream()
pool = transduct.Allocator(limit=64 << 20)
intact: list[bool] = []
consumed: deque[transduct.Event] = deque()


def fill(block: transduct.Block, value: int) -> None:
    np.asarray(block).fill(value)


def check(block: transduct.Block, value: int) -> None:
    intact.append(bool((np.asarray(block) == value).all()))


for batch in range(BATCHES):
    # This bounds the queue, and tells the allocator that the oldest block may be reused.
    if len(consumed) == DEPTH:
        producer.wait(consumed.popleft())

    block = pool.allocate((1 + batch % 3) << 20, producer)
    producer.launch(partial(fill, block, batch))
    block.share(consumer)
    block.release(producer)  # In stream order: the fill has not run yet.

    consumer.wait(producer.record())
    consumer.launch(partial(check, block, batch))
    block.release(consumer)
    consumed.append(consumer.record())

consumer.synchronize()
stats = pool.stats()
print(f"{sum(intact)} of {BATCHES} batches intact")
print(f"{stats.peak_reserved >> 20} MiB reserved at the peak, and {stats.waits} waits at the limit")
