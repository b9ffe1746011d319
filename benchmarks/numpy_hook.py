"""NumPy's calls on our allocator, beside the same calls on NumPy's own."""

import contextlib
import statistics
import time
from collections.abc import Callable

import numpy as np

import transduct

MIB = 1 << 20


def grow() -> None:
    array = np.empty(0, np.uint8)
    for step in range(1, 2001):
        array.resize(step * 64 * MIB // 2000, refcheck=False)


def fill_grow_and_shrink() -> None:
    array = np.ones(128 * MIB, np.uint8)
    for size in (129 * MIB, 32 * MIB):
        array.resize(size, refcheck=False)


CASES: dict[str, Callable[[], object]] = {
    "resize 2,000 times, up to 64 MiB": grow,
    "fill 128 MiB, grow it and shrink it": fill_grow_and_shrink,
    "fromiter of a million": lambda: np.fromiter(iter(range(10**6)), np.int64),
    "zeros of 1 GiB, untouched": lambda: np.zeros(1024 * MIB, np.uint8),
    "100 zeros of 1 MiB, kept": lambda: [np.zeros(MIB, np.uint8) for _ in range(100)],
    "100 zeros of 1 MiB, filled": lambda: [np.zeros(MIB, np.uint8).fill(1) for _ in range(100)],
    "10,000 empty of 64 B": lambda: [np.empty(8).size for _ in range(10_000)],
}


def milliseconds(case: Callable[[], object], hooked: bool) -> float:
    times = []
    with transduct.hooks.install_numpy() if hooked else contextlib.nullcontext():
        for _ in range(5):
            start = time.perf_counter()
            case()
            times.append(1e3 * (time.perf_counter() - start))
    transduct.trim()
    return statistics.median(times)


if __name__ == "__main__":
    print("| Call | transduct, ms | NumPy, ms |\n|---|---|---|")
    for name, case in CASES.items():
        print(f"| {name} | {milliseconds(case, True):.3g} | {milliseconds(case, False):.3g} |")
