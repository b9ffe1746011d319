"""Ping-pong of CUDA memory between two processes, beside a copy on one device.

With a single GPU the ranks share it, and CUDA gives them turns.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch

import transduct

TRIPS = {8: 100, 1 << 20: 50, 64 << 20: 4}
ROUNDS = 5


def one_way_microseconds(trip: Callable[[], object], trips: int) -> list[float]:
    """One figure for each round, after a first round that is thrown away."""
    times = []
    for _ in range(ROUNDS + 1):
        start = time.perf_counter()
        for _ in range(trips):
            trip()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / trips / 2 * 1e6)
    return times[1:]


def measure(comm: transduct.Communicator, size: int, trips: int) -> None:
    """Print one row on rank 0."""
    stream, peer = transduct.Stream("cuda"), 1 - comm.rank
    ball = torch.full((size,), comm.rank + 1, dtype=torch.uint8, device="cuda")
    spare = torch.empty_like(ball)
    torch.cuda.synchronize()
    first, second = (comm.send, comm.recv) if comm.rank == 0 else (comm.recv, comm.send)

    def round_trip() -> None:
        first(ball, peer, stream)
        second(ball, peer, stream)

    def copy_both_ways() -> None:
        spare.copy_(ball)
        ball.copy_(spare)

    times = one_way_microseconds(round_trip, trips)
    stream.synchronize()
    if not bool((ball == 1).all()):
        raise RuntimeError("the message was damaged")
    if comm.rank == 0:
        copy = one_way_microseconds(copy_both_ways, trips)
        median = statistics.median(times)
        print(
            f"| {size} | {median:.1f} | {min(times):.1f} to {max(times):.1f} "
            f"| {size / median / 1e3:.2f} | {statistics.median(copy):.1f} |"
        )


def run(rank: int, rendezvous: str) -> None:
    """One rank."""
    gpus = min(torch.cuda.device_count(), 2)
    torch.cuda.set_device(rank % gpus)
    if rank == 0:
        print(f"Send and receive between two processes on {gpus} x {torch.cuda.get_device_name()}")
        print("| bytes | one way, us | range | GB/s | device copy, us |")
    with transduct.Communicator(rank, 2, rendezvous, 20, device="cuda") as comm:
        for size, trips in TRIPS.items():
            measure(comm, size, trips)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        run(1, sys.argv[1])
    else:
        place = f"/transduct-benchmark-{os.getpid()}"
        with subprocess.Popen([sys.executable, __file__, place]) as other:
            run(0, place)
        sys.exit(other.returncode)
