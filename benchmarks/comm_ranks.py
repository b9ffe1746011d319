"""The two ranks that comm.py times through Python, on one host or on two.

The two hosts are network namespaces, so that needs the right to make them.
"""

import argparse
import ctypes
import multiprocessing
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import transduct.torch

ROUNDS = 11
BYTES_PER_ROUND = 16 << 20
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # They exist only on the link between the two namespaces.
CLONE_NEWNET, CLONE_NEWNS = 0x40000000, 0x20000
FORK = multiprocessing.get_context("fork")

Move = Callable[[torch.Tensor, int], object]


def ping_pong(rank: int, sizes: Sequence[int], contenders: Sequence[tuple[Move, Move]]) -> None:
    """Time each contender's send and receive at every size. Rank 0 prints a line for each size."""
    for size in sizes:
        sent, received = torch.ones(size // 4), torch.zeros(size // 4)
        trips = min(max(BYTES_PER_ROUND // size, 1), 100)
        times: list[list[float]] = [[] for _ in contenders]
        for _ in range(ROUNDS):
            for own, (send, recv) in zip(times, contenders, strict=True):
                moves = [(send, sent), (recv, received)][:: 1 if rank == 0 else -1]
                for count in (1 + trips // 10, trips):  # The first trips warm up.
                    start = time.perf_counter()
                    for move, tensor in moves * count:
                        move(tensor, 1 - rank)
                own.append((time.perf_counter() - start) / trips / 2 * 1e6)
        if rank == 0:
            print(f"times {size}", *(" ".join(map(str, own)) for own in times), sep=";", flush=True)


def through(backend: str) -> tuple[Move, Move]:
    """`dist.send` and `dist.recv` on a new group."""
    group = dist.new_group(backend=backend)
    return partial(dist.send, group=group), partial(dist.recv, group=group)


def on_one_host(rank: int, sizes: Sequence[int], folder: str) -> None:
    """One rank of the benchmark on one host. Rank 0 starts the other."""
    if rank == 0:
        FORK.Process(target=on_one_host, args=(1, sizes, folder), daemon=True).start()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    ping_pong(rank, sizes, [through("gloo"), through("transduct")])
    dist.destroy_process_group()


def ip(arguments: str) -> None:
    """Run `ip` in this process's network namespace."""
    subprocess.run(["ip", *arguments.split()], check=True)


def on_own_host(rank: int, sizes: Sequence[int], barrier: Any) -> None:
    """One rank of the network benchmark. Its namespace goes away with its process."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "can't make a network namespace")
    if rank == 0:
        FORK.Process(target=on_own_host, args=(1, sizes, barrier), daemon=True).start()
    else:
        ip(f"link add name veth1 type veth peer name veth0 netns {os.getppid()}")
    barrier.wait()
    ip(f"address add {ADDRESSES[rank]}/24 dev veth{rank}")
    for device in ("lo", f"veth{rank}"):
        ip(f"link set {device} up")
    os.environ["GLOO_SOCKET_IFNAME"] = f"veth{rank}"
    dist.init_process_group("gloo", f"tcp://{ADDRESSES[0]}:29500", rank=rank, world_size=2)
    with transduct.Communicator(rank, 2, f"tcp://{ADDRESSES[0]}:29501", 60, token="test") as comm:
        contenders = [through("gloo"), (comm.send, comm.recv), through("transduct")]
        with mock.patch.dict(
            os.environ, GLOO_DEVICE_TRANSPORT="TCP"
        ):  # The backend then uses Gloo.
            contenders.append(through("transduct"))
        ping_pong(rank, sizes, contenders)
    dist.destroy_process_group()


def main() -> None:
    """Run both ranks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("where", choices=["one-host", "two-hosts"])
    parser.add_argument("sizes", nargs="+", type=int, help="in bytes")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        if options.where == "one-host":
            on_one_host(0, options.sizes, folder)
        else:
            on_own_host(0, options.sizes, FORK.Barrier(2, timeout=60))
        for peer in FORK.active_children():
            peer.join()


if __name__ == "__main__":
    main()
