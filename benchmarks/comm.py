"""Send and receive beside Open MPI and Gloo. It writes docs/benchmarks/communication.md.

It builds comm.cpp in build/release, which needs CMake, libopenmpi-dev and openmpi-bin. The ranks
that use Python are in comm_ranks.py, and `network` needs `unshare` and `ip` for them.
"""

import statistics
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from runner import Page, built, number, run
from targets import Figure

KIB, MIB = 1 << 10, 1 << 20
SIZES = (8, 512, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 8 * MIB, 64 * MIB)
MPIRUN = "mpirun --allow-run-as-root --bind-to none --mca pml ob1 --mca btl self,vader"
RANKS = [sys.executable, str(Path(__file__).with_name("comm_ranks.py"))]


def name_of(size: int) -> str:
    unit, name = next(pair for pair in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size >= pair[0])
    return f"{size // unit} {name}"


def race(
    page: Page,
    table: str,
    command: Sequence[str],
    bars: Mapping[str, float | None],
    sizes: Sequence[int] = SIZES,
) -> Iterator[Figure]:
    """Run a program that times contenders in turns, and write its table.

    `bars` names the contenders in order. The first is the yardstick, and a bar limits the ratio to
    its time. For each size, the program prints "times SIZE;" and each contender's times.
    """
    arguments = map(str, sizes[:1] if page.smoke else sizes)
    lines = subprocess.check_output([*command, *arguments], text=True).splitlines()
    yardstick, *ours = bars
    rows = []
    for line in (line for line in lines if line.startswith("times ")):
        size, *fields = line.removeprefix("times ").split(";")
        theirs, *times = ([float(x) for x in field.split()] for field in fields)
        row = [name_of(int(size)), number(statistics.median(theirs))]
        for name, own in zip(ours, times, strict=True):
            ratios = [one / other for one, other in zip(own, theirs, strict=True)]
            low, middle, high = statistics.quantiles(ratios)
            row += [number(statistics.median(own)), f"{middle:.2f} ({low:.2f} to {high:.2f})"]
            if (bar := bars[name]) is not None:
                yield f"{table}, {row[0]}: {name} / {yardstick}", middle, "<=", bar
        rows.append(row)
    columns = [column for name in ours for column in (f"{name}, µs", "Time ratio")]
    page.table(table, ["Message", f"{yardstick}, µs", *columns], rows)
    if notes := [line.removeprefix("note ") for line in lines if line.startswith("note ")]:
        page.write(f"{table}-notes", " ".join(notes))


def beside_mpi(page: Page) -> Iterator[Figure]:
    program = str(built("comm_benchmark"))
    two = [*f"{MPIRUN} -n 2".split(), program]
    yield from race(page, "two", two, {"Open MPI": None, "Blocking": 1.2, "On a stream": None})
    eight = [*f"{MPIRUN} -n 8 --oversubscribe --mca mpi_yield_when_idle 1".split(), program]
    sizes = [size for size in SIZES if size <= 8 * MIB]
    yield from race(page, "eight", eight, {"Open MPI": None, "transduct": 1.2}, sizes)


def on_one_host(page: Page) -> Iterator[Figure]:
    yield from race(page, "torch", [*RANKS, "one-host"], {"Gloo": None, "transduct": 1})


def between_hosts(page: Page) -> Iterator[Figure]:
    # In a user namespace of its own, a process may make network namespaces.
    command = ["unshare", "--user", "--map-root-user", *RANKS, "two-hosts"]
    bars = {"Gloo": None, "`Communicator`": 1, "Our backend": 1, "The same through Gloo": None}
    yield from race(page, "network", command, bars)


if __name__ == "__main__":
    timed = {"mpi": beside_mpi, "torch": on_one_host, "network": between_hosts}
    raise SystemExit(run("communication", ["torch"], timed, {}))
