"""Ping-pong over TCP between two network namespaces: the UCX transport beside Gloo, taking turns.

    unshare --user --map-root-user python benchmarks/network_comm.py

The namespaces are joined by a veth pair and go away with the processes. It needs `ip`.
"""

import ctypes
import multiprocessing
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import transduct

ROUNDS = 9
TRIPS = {8: 100, 4 << 10: 100, 64 << 10: 50, 1 << 20: 20, 8 << 20: 3, 64 << 20: 1}
ADDRESSES = ("192.0.2.1", "192.0.2.2")
CLONE_NEWNET, CLONE_NEWNS = 0x40000000, 0x20000

Move = Callable[[torch.Tensor, int], object]


def ip(arguments: str) -> None:
    """Run `ip` in this process's namespace."""
    subprocess.run(["ip", *arguments.split()], check=True)


def one_way_seconds(rank: int, send: Move, recv: Move, tensor: torch.Tensor, trips: int) -> float:
    """The mean over `trips` round trips."""
    start = time.perf_counter()
    for _ in range(trips):
        for move in (send, recv) if rank == 0 else (recv, send):
            move(tensor, 1 - rank)
    return (time.perf_counter() - start) / trips / 2


def race(rank: int) -> None:
    """Print a table on rank 0."""
    ip(f"address add {ADDRESSES[rank]}/24 dev veth{rank}")
    for device in ("lo", f"veth{rank}"):
        ip(f"link set {device} up")
    while Path(f"/sys/class/net/veth{rank}/operstate").read_text() != "up\n":
        time.sleep(0.05)  # UCX ignores a device that is still coming up.
    os.environ.update(GLOO_SOCKET_IFNAME=f"veth{rank}", TRANSDUCT_HOST_ID=str(rank))
    comm = transduct.Communicator(rank, 2, f"tcp://{ADDRESSES[0]}:29501", 60, token="benchmark")
    dist.init_process_group("gloo", f"tcp://{ADDRESSES[0]}:29500", rank=rank, world_size=2)
    contenders: dict[str, tuple[Move, Move]] = {
        "Gloo": (dist.send, dist.recv),
        "transduct": (comm.send, comm.recv),
    }
    if rank == 0:
        print("| bytes | | one way, us | range | GB/s | speed against Gloo |")
    for size, trips in TRIPS.items():
        tensor = torch.ones(size // 4)
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(ROUNDS):
            for name, moves in contenders.items():
                one_way_seconds(rank, *moves, tensor, 1 + trips // 10)
                times[name].append(one_way_seconds(rank, *moves, tensor, trips) * 1e6)
        for name, own in times.items() if rank == 0 else ():
            median = statistics.median(own)
            print(
                f"| {size} | {name} | {median:.1f} | {min(own):.1f} to {max(own):.1f} "
                f"| {size / median / 1e3:.2f} | {statistics.median(times['Gloo']) / median:.2f} |"
            )
    comm.close()
    dist.destroy_process_group()


def leave_network() -> None:
    """Give this process a network of its own, and the /sys in which UCX finds its devices."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET | CLONE_NEWNS) != 0:
        raise OSError(ctypes.get_errno(), "can't make a network namespace")
    for arguments in ("--make-rprivate /", "-t sysfs sysfs /sys"):
        subprocess.run(["mount", *arguments.split()], check=True)


def second_host(barrier: Any) -> None:
    """Wait in a new namespace for one end of the veth pair, and be rank 1."""
    leave_network()
    barrier.wait()
    barrier.wait()
    race(1)


def main() -> None:
    """Make the namespaces, and be rank 0."""
    leave_network()
    torch.set_num_threads(1)
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2, timeout=60)
    peer = context.Process(target=second_host, args=(barrier,), daemon=True)
    peer.start()
    barrier.wait()
    ip(f"link add name veth0 type veth peer name veth1 netns {peer.pid}")
    barrier.wait()
    race(0)
    peer.join()


if __name__ == "__main__":
    main()
