"""Prints the tables of docs/benchmarks/communication.md: send and receive beside Open MPI and Gloo.

    python benchmarks/comm.py [mpi] [torch] [network]

`mpi` needs the `comm_benchmark` target built, and `network` needs `unshare` and `ip`.
"""

import argparse
import ctypes
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import transduct.torch

KIB, MIB = 1 << 10, 1 << 20
SIZES = (8, 512, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 8 * MIB, 64 * MIB)
ROUNDS = 11
PROGRAM = Path(__file__).resolve().parents[1] / "build/release/benchmarks/comm_benchmark"
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # They exist only on the link between the two namespaces.
CLONE_NEWNET, CLONE_NEWNS = 0x40000000, 0x20000
FORK = multiprocessing.get_context("fork")

Move = Callable[[torch.Tensor, int], object]


def print_head(title: str, names: Sequence[str]) -> None:
    """Begin a table whose first contender is the yardstick."""
    columns = ["Message", f"{names[0]}, µs"]
    for name in names[1:]:
        columns += [f"{name}, µs", "Time ratio"]
    print(f"\n## {title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)


def print_row(size: int, times: Sequence[Sequence[float]]) -> None:
    """Print each contender's median, and the quartiles of its ratios to the first in each round."""

    def median(own: Sequence[float]) -> str:
        value = statistics.median(own)
        return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"

    unit, name = next(pair for pair in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size >= pair[0])
    cells = [f"{size // unit} {name}", median(times[0])]
    for own in times[1:]:
        ratios = [ours / theirs for ours, theirs in zip(own, times[0], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        cells += [median(own), f"{middle:.2f} ({low:.2f} to {high:.2f})"]
    print(f"| {' | '.join(cells)} |", flush=True)


def mpirun(options: str, sizes: Sequence[int]) -> None:
    """Run the C++ benchmark, and print its rows."""
    command = (
        f"mpirun --allow-run-as-root --bind-to none --mca pml ob1 --mca btl self,vader {options}"
    )
    output = subprocess.check_output([*command.split(), PROGRAM, *map(str, sizes)], text=True)
    for line in output.splitlines():
        if line.startswith("times "):
            size, *times = line.removeprefix("times ").split(";")
            print_row(int(size), [[float(x) for x in own.split()] for own in times])
        else:
            print(f"\n{line}", flush=True)


def beside_mpi() -> None:
    """The C++ interface on one host."""
    print_head("Two ranks in C++", ["Open MPI", "Blocking", "On a stream"])
    mpirun("-n 2", SIZES)
    print_head("Eight ranks in C++", ["Open MPI", "transduct"])
    mpirun("-n 8 --oversubscribe --mca mpi_yield_when_idle 1", [x for x in SIZES if x <= MIB])


def ping_pong(title: str, rank: int, contenders: dict[str, tuple[Move, Move]]) -> None:
    """Time each contender's send and receive at every size, and print a table on rank 0."""
    if rank == 0:
        print_head(title, list(contenders))
    for size in SIZES:
        sent, received = torch.ones(size // 4), torch.zeros(size // 4)
        trips = min(max(16 * MIB // size, 1), 100)
        times: list[list[float]] = [[] for _ in contenders]
        for _ in range(ROUNDS):
            for own, (send, recv) in zip(times, contenders.values(), strict=True):
                moves = [(send, sent), (recv, received)][:: 1 if rank == 0 else -1]
                for count in (1 + trips // 10, trips):  # The first trips warm up.
                    start = time.perf_counter()
                    for move, tensor in moves * count:
                        move(tensor, 1 - rank)
                own.append((time.perf_counter() - start) / trips / 2 * 1e6)
        if rank == 0:
            print_row(size, times)


def through(backend: str) -> tuple[Move, Move]:
    """`dist.send` and `dist.recv` on a new group."""
    group = dist.new_group(backend=backend)
    return partial(dist.send, group=group), partial(dist.recv, group=group)


def on_one_host(rank: int, folder: str) -> None:
    """One rank of the torch.distributed benchmark."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    contenders = {"Gloo": through("gloo"), "transduct": through("transduct")}
    ping_pong("torch.distributed on one host", rank, contenders)
    dist.destroy_process_group()


def beside_gloo() -> None:
    """The torch.distributed backend on one host."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [FORK.Process(target=on_one_host, args=(rank, folder)) for rank in (0, 1)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()


def ip(arguments: str) -> None:
    """Run `ip` in this process's network namespace."""
    subprocess.run(["ip", *arguments.split()], check=True)


def on_own_host(rank: int, barrier: Any) -> None:
    """One rank of the network benchmark. Its namespace goes away with its process."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET | CLONE_NEWNS) != 0:
        raise OSError(ctypes.get_errno(), "can't make a network namespace")
    for arguments in ("--make-rprivate /", "-t sysfs sysfs /sys"):  # UCX finds devices in /sys.
        subprocess.run(["mount", *arguments.split()], check=True)
    if rank == 0:
        peer = FORK.Process(target=on_own_host, args=(1, barrier), daemon=True)
        peer.start()
    else:
        ip(f"link add name veth1 type veth peer name veth0 netns {os.getppid()}")
    barrier.wait()
    ip(f"address add {ADDRESSES[rank]}/24 dev veth{rank}")
    for device in ("lo", f"veth{rank}"):
        ip(f"link set {device} up")
    while Path(f"/sys/class/net/veth{rank}/operstate").read_text() != "up\n":
        time.sleep(0.05)  # UCX ignores a device that is still coming up.
    os.environ["GLOO_SOCKET_IFNAME"] = f"veth{rank}"
    dist.init_process_group("gloo", f"tcp://{ADDRESSES[0]}:29500", rank=rank, world_size=2)
    with transduct.Communicator(rank, 2, f"tcp://{ADDRESSES[0]}:29501", 60, token="test") as comm:
        contenders = {
            "Gloo": through("gloo"),
            "`Communicator`": (comm.send, comm.recv),
            "Our backend": through("transduct"),
        }
        with mock.patch.dict(os.environ, UCX_NET_DEVICES="none"):
            contenders["Our backend without UCX"] = through("transduct")
        ping_pong("Between hosts", rank, contenders)
    dist.destroy_process_group()
    if rank == 0:
        peer.join()


def between_hosts() -> None:
    """Run this file again in a user namespace, where it may make network namespaces."""
    command = ["unshare", "--user", "--map-root-user", sys.executable, __file__, "--first-host"]
    subprocess.run(command, check=True)


def main() -> None:
    """Print the tables that are asked for."""
    parts = {"mpi": beside_mpi, "torch": beside_gloo, "network": between_hosts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--first-host", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.first_host:
        return on_own_host(0, FORK.Barrier(2, timeout=60))
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "CPU")
    print(f"{model}, {len(os.sched_getaffinity(0))} cores; PyTorch {torch.__version__}", flush=True)
    for part in options.parts:
        parts[part]()


if __name__ == "__main__":
    main()
