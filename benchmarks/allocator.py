"""The host allocator beside others. It writes docs/benchmarks/allocator.md.

It builds its two C++ programs in build/release, which needs CMake and libmimalloc-dev.
"""

import statistics
import subprocess
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from runner import Page, built, milliseconds, number, run
from targets import Figure

import transduct
from transduct._cli.bench.measure import Contender

MIB = 1 << 20
LIVE_BLOCKS = (100, 1_000, 10_000, 100_000)


def output_of(program: str, *arguments: str) -> str:
    """Build one of the C++ programs, and run it."""
    return subprocess.check_output([built(program), *arguments], text=True)


def speed(page: Page) -> Iterator[Figure]:
    lines = output_of("allocator_speed", *["--smoke"] * page.smoke).splitlines()
    samples = (line.split("\t") for line in lines)
    medians = {name: statistics.median(map(float, values)) for name, *values in samples}
    cases = {
        "log-uniform": ("A step with 256 live blocks of log-uniform sizes, ns", 2),
        "uniform": ("The same with uniform sizes, ns", 2),
        "large": ("Getting 485 MB again and touching it, ms", 10),
    }
    libraries, rows = ("transduct", "mimalloc", "glibc"), []
    for case, (title, speed_up) in cases.items():
        ours, *others = times = [medians[f"{case}, {library}"] for library in libraries]
        rows.append([title, *map(number, times)])
        peer = others[-1] if case == "large" else min(others)  # That case's bar refers to glibc.
        yield f"{case}: the peer's time / ours", peer / ours, ">=", speed_up
    page.table("speed", ["Case", *libraries], rows)
    series = {"live": "A step, ns", "cached": "The same with the caller's handle in the cache"}
    rows = [
        [title, *(number(medians[f"{key}, {count}"]) for count in LIVE_BLOCKS)]
        for key, title in series.items()
    ]
    page.table("blocks", ["Live blocks", *(f"{count:,}" for count in LIVE_BLOCKS)], rows)
    yield "100,000 live blocks / 100", medians["live, 100000"] / medians["live, 100"], "<=", 2.5
    shared, apart = medians["threads, shared"], medians["threads, apart"]
    heading = "Two threads with one allocator", "Two threads with an allocator each"
    page.table("threads", heading, [[f"{shared:.2f}", f"{apart:.2f}"]])
    yield "two streams on two threads / one", shared, ">=", 1.7


def traces(_page: Page) -> Iterator[Figure]:
    text = output_of("allocator_traces")
    print(text)
    for line in text.splitlines()[2:]:
        *name, _live, _median, worst, _per_stream, _moved, _waits = line.split()
        yield f"{' '.join(name)}: reserved / live", float(worst), "<=", 1.15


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


def hooked(case: Callable[[], object]) -> object:
    with transduct.hooks.install_numpy():
        return case()


def numpy_hook(page: Page) -> Iterator[Figure]:
    rows = []
    for name, case in list(CASES.items())[-1 if page.smoke else 0 :]:
        steps = [Contender("ours", partial(hooked, case)), Contender("NumPy", case)]
        ours, theirs = page.measure(steps, 5).values()
        rows.append([name, milliseconds(ours), milliseconds(theirs)])
        yield f"{name} / NumPy", ours.median / theirs.median, "<=", 2
    page.table("numpy", ["Call", "transduct, ms", "NumPy, ms"], rows)


if __name__ == "__main__":
    timed = {"speed": speed, "numpy": numpy_hook}
    raise SystemExit(run("allocator", ["numpy"], timed, {"traces": traces}))
