"""Jobs for test_distributed.py whose ranks, children of multiprocessing, end in various ways."""

import multiprocessing
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import transduct.torch  # noqa: F401

FORK = multiprocessing.get_context("fork")
POOLS = []
THROUGH_GLOO = {"GLOO_DEVICE_TRANSPORT": "TCP"}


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
    for settings in ({}, THROUGH_GLOO):
        os.environ.update(settings, TRANSDUCT_HOST_ID=str(rank))
        group = dist.new_group()
        assert not dist.irecv(torch.zeros(1), (rank + 1) % 3, group).is_completed()
    done.set()
    dist.barrier()


def held():
    """Descriptors, our mappings, and threads."""
    mappings = Path("/proc/self/maps").read_text().count("memfd:transduct")
    return len(os.listdir("/proc/self/fd")), mappings, len(os.listdir("/proc/self/task"))


def a_destroyed_group_holds_no_more_than_one_of_gloo(rank, done):
    def left_by(backend, end):
        dist.barrier(waiting_room)
        before = held()
        group = dist.new_group(backend=backend)
        works = [dist.isend(torch.ones(1), (rank + 1) % 3, group)]
        works.append(dist.irecv(torch.zeros(1), (rank - 1) % 3, group))
        assert all(work.wait() for work in works)
        with ThreadPoolExecutor(1) as thread:
            if backend == "transduct":
                works.append(dist.irecv(torch.zeros(1), (rank + 1) % 3, group))
                blocked = thread.submit(dist.recv, torch.zeros(1), (rank + 1) % 3, group, 1)
                time.sleep(0.05)
            dist.barrier(waiting_room)
            end(group)
            if backend == "transduct":
                assert isinstance(blocked.exception(10), RuntimeError)
                with pytest.raises(RuntimeError):
                    works[-1].wait()
                with pytest.raises(RuntimeError, match=r"destroyed|aborted"):
                    group.send([torch.ones(1)], (rank + 1) % 3, 0)
        dist.barrier(waiting_room)
        time.sleep(0.3)  # The system lists a thread for a moment after its end.
        kept.append((group, works, backend == "transduct" and blocked))
        return [now - then for now, then in zip(held(), before, strict=True)]

    waiting_room, kept = dist.new_group(backend="gloo"), []
    of_gloo = left_by("gloo", dist.destroy_process_group)
    for host, settings in (("shared", {}), (str(rank), {}), (str(rank), THROUGH_GLOO)):
        os.environ.update(settings, TRANSDUCT_HOST_ID=host)
        for end in (dist.destroy_process_group, lambda group: group.abort()):
            left = left_by("transduct", end)
            assert all(x <= y for x, y in zip(left, of_gloo, strict=True)), (host, left, of_gloo)
    dist.barrier(waiting_room)  # A rank that exits opens a channel to each peer, to say so.
    done.set()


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
    run(a_destroyed_group_holds_no_more_than_one_of_gloo)
    run(a_polled_receive_between_hosts_is_left_pending)
