"""The contenders that need only NumPy."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import transduct
from transduct._cli.bench.batch import Answer, pad
from transduct._cli.bench.measure import Contender
from transduct._cli.bench.workloads import BLANK, Workload


def warm_copy(source: Any, target: Any) -> Contender:
    """The C library's memcpy between two arrays with resident pages, on the loss's thread count."""
    threads = transduct.get_num_threads()
    pool = ThreadPoolExecutor(threads)
    parts = [np.array_split(array.reshape(-1), threads) for array in (target, source)]
    np.copyto(target, source)
    return Contender("copy (memcpy)", lambda: list(pool.map(np.copyto, *parts)))


def contenders(workload: Workload, dtype: str, padded: bool) -> list[Contender]:
    """A copy of the packed logits, and `transduct.rnnt_loss` out of place and in place."""
    if dtype == "bfloat16":
        raise ValueError("bfloat16 needs PyTorch")
    packed = workload.logits().astype(dtype, copy=False)
    logits = pad(workload, packed, np.zeros(workload.padded_shape, dtype)) if padded else packed
    scratch = logits.copy()
    errors = Answer(workload, packed).errors
    return [
        warm_copy(packed, scratch.reshape(-1)[: packed.size].reshape(packed.shape)),
        Contender(
            "transduct",
            lambda: transduct.rnnt_loss(logits, *workload.integers, BLANK),
            errors=errors,
        ),
        Contender(
            "transduct, in place",
            lambda: transduct.rnnt_loss(scratch, *workload.integers, BLANK, out=scratch),
            lambda: np.copyto(scratch, logits),
            errors,
        ),
    ]
