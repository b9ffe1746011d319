"""Ping-pong through torch.distributed: our backend beside Gloo, taking turns in one run.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 benchmarks/torch_comm.py
"""

import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

import transduct.torch  # noqa: F401

ROUNDS = 15
TRIPS = {8: 300, 64 << 10: 100, 1 << 20: 100, 64 << 20: 1}


def one_way_seconds(group: Any, sent: torch.Tensor, received: torch.Tensor, trips: int) -> float:
    """The mean over `trips` round trips, if any."""
    peer = 1 - dist.get_rank()
    start = time.perf_counter()
    for _ in range(trips):
        if peer == 0:
            dist.recv(received, peer, group)
        dist.send(sent, peer, group)
        if peer == 1:
            dist.recv(received, peer, group)
    return (time.perf_counter() - start) / max(trips, 1) / 2


def main() -> None:
    """Print a table on rank 0."""
    dist.init_process_group("transduct")
    groups = {"Gloo": dist.new_group(backend="gloo"), "transduct": None}
    if dist.get_rank() == 0:
        print("| bytes | | one way, us | range | GB/s | speed against Gloo |")
    for size, trips in TRIPS.items():
        sent, received = torch.ones(size // 4), torch.zeros(size // 4)
        times: dict[str, list[float]] = {name: [] for name in groups}
        for turn in range(ROUNDS):
            for name, group in groups.items():
                one_way_seconds(group, sent, received, trips // 10 if turn else trips)
                times[name].append(one_way_seconds(group, sent, received, trips) * 1e6)
        if dist.get_rank() != 0:
            continue
        for name, own in times.items():
            median = statistics.median(own)
            print(
                f"| {size} | {name} | {median:.1f} | {min(own):.1f} to {max(own):.1f} "
                f"| {size / median / 1e3:.2f} | {statistics.median(times['Gloo']) / median:.1f} |"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
