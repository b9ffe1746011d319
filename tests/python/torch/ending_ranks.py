"""Jobs for test_distributed.py whose ranks, children of multiprocessing, end in various ways."""

import multiprocessing
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import transduct.torch  # noqa: F401

FORK = multiprocessing.get_context("fork")
POOLS = []


def threads_outlive_the_main_thread(rank, done):
    def exchange():
        time.sleep(0.3)
        dist.recv(received := torch.zeros(1), 0) if rank else dist.send(torch.ones(1), 1)
        if rank == 1 and received == 1:
            done.set()

    POOLS.append(ThreadPoolExecutor(1))
    POOLS[0].submit(int)  # Its thread stays, idle.
    if rank < 2:
        threading.Thread(target=exchange).start()


def an_exception_fails_a_receive_from_any_source(rank, done):
    if rank == 2:
        dist.recv(torch.zeros(1), 0)
        raise ValueError("expected")
    if rank == 0:
        dist.send(torch.ones(1), 2)
        with pytest.raises(RuntimeError, match="rank 2 has aborted"):
            dist.recv(torch.zeros(1))
        done.set()
    done.wait(30)


def a_return_does_not(rank, done):
    if rank == 1:
        time.sleep(0.6)
        dist.send(torch.ones(1), 0)
    elif rank == 0:
        time.sleep(0.3)
        assert dist.recv(torch.zeros(1)) == 1
        done.set()


def a_polled_receive_between_hosts_is_left_pending(rank, done):
    os.environ["TRANSDUCT_HOST_ID"] = str(rank)
    group = dist.new_group()
    assert not dist.irecv(torch.zeros(1), (rank + 1) % 3, group).is_completed()
    done.set()
    dist.barrier()


def run(body, statuses=(0, 0, 0)):
    def main(rank):
        dist.init_process_group("transduct", f"file://{folder}/s", timedelta(seconds=30), 3, rank)
        started.wait(30)
        body(rank, done)

    started, done = FORK.Barrier(3), FORK.Event()
    with tempfile.TemporaryDirectory() as folder:
        ranks = [FORK.Process(target=main, args=(rank,), daemon=True) for rank in range(3)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(60)
    assert done.is_set() and tuple(rank.exitcode for rank in ranks) == statuses, body.__name__
    print("passed", body.__name__, flush=True)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    run(threads_outlive_the_main_thread)
    run(an_exception_fails_a_receive_from_any_source, (0, 0, 1))
    run(a_return_does_not)
    run(a_polled_receive_between_hosts_is_left_pending)
