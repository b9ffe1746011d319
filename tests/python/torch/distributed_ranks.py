"""One rank of test_distributed.py. Ranks 0 and 1 share a host, and rank 2 claims another."""

import copy
import os
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import transduct.torch  # noqa: F401

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@check
def dtypes_and_strides(rank, pair):
    for dtype in (torch.bfloat16, torch.int16, torch.bool, torch.complex64, torch.float8_e5m2):
        expected = (noise(300, 500).relu() * 9).to(dtype).T
        if rank == 0:
            dist.send(expected, 1, tag=4)
        elif rank == 1:
            received = torch.zeros(500, 600, dtype=dtype)[:, ::2]
            assert dist.recv(received, 0, tag=4) == 0
            assert torch.equal(received.to(torch.complex64), expected.to(torch.complex64))


@check
def mismatch(rank, pair):
    if rank == 0:
        for _ in range(3):
            dist.send(torch.ones(35), 1)
    elif rank == 1:
        received = torch.zeros(36)
        with pytest.raises(RuntimeError, match=r"35 float32 .* 36 float32"):
            dist.recv(received, 0)
        work = dist.irecv(received[:35], 0, tag=1)
        with pytest.raises(RuntimeError, match=r"tag 0 .* tag 1"):
            work.wait()
        assert work.is_completed() and not work.is_success() and not received.any()
        with pytest.raises(ValueError, match="src"):
            dist.recv(received)
        dist.recv(received[:35], 0)
        assert received.sum() == 35


@check
def polling_and_progress_without_waiting(rank, pair):
    expected = noise(2_000_000)
    if rank == 1:
        work = dist.irecv(received := torch.zeros_like(expected), 0)
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(timedelta(milliseconds=5))
        assert not work.is_completed()
    dist.barrier()
    if rank == 0:
        dist.isend(expected.clone(), 1)  # Both the tensor and the work are dropped.
    elif rank == 1:
        while not work.is_completed():
            time.sleep(0.001)
        assert torch.equal(received, expected)


@check
def batches_within_and_across_hosts(rank, pair):
    peers = [peer for peer in range(3) if peer != 2 or rank != 2]
    received = {peer: torch.zeros(1_000_000) for peer in peers}
    sends = [dist.P2POp(dist.isend, noise(1_000_000, seed=rank), peer) for peer in peers]
    receives = [dist.P2POp(dist.irecv, received[peer], peer) for peer in peers]
    for peer, work in zip(2 * peers, dist.batch_isend_irecv(sends + receives), strict=True):
        assert type(work).__module__.startswith("transduct") == (2 not in (rank, peer))
        work.wait()
    for peer in peers:
        assert torch.equal(received[peer], noise(1_000_000, seed=peer))


@check
def collectives_and_objects(rank, pair):
    assert dist.get_backend() == dist.group.WORLD.name() == "transduct"
    dist.all_reduce(total := torch.tensor(rank + 1))
    dist.reduce(largest := torch.tensor(rank), 2, dist.ReduceOp.MAX)
    dist.all_gather_into_tensor(ranks := torch.zeros(3, dtype=torch.int64), torch.tensor([rank]))
    dist.all_gather_object(names := [None] * 3, f"rank {rank}")
    assert (total, ranks.tolist(), names[2]) == (6, [0, 1, 2], "rank 2")
    assert rank != 2 or largest == 2
    if rank == 0:
        dist.send_object_list([{"a": 1}, "b"], 1)
    elif rank == 1:
        dist.recv_object_list(objects := [None, None], 0)
        assert objects == [{"a": 1}, "b"]


def models():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4))
    return model, copy.deepcopy(model)


@check
def data_parallel(rank, pair):
    if rank == 2:
        return
    model, whole = models()
    parallel = torch.nn.parallel.DistributedDataParallel(model, process_group=pair)
    for _ in range(2):
        parallel(noise(2, 5, 8)[rank]).square().mean().backward()
        whole(noise(2, 5, 8)).square().mean().backward()
    torch.testing.assert_close(model[0].weight.grad, whole[0].weight.grad)


@check
def pipeline(rank, pair):
    if rank == 2:
        return
    from torch.distributed import pipelining  # It takes seconds, so only those who need it do.

    model, whole = models()
    inputs, targets, loss = noise(8, 8), noise(8, 4), torch.nn.MSELoss()
    stage = pipelining.PipelineStage(model[rank], rank, 2, torch.device("cpu"), group=pair)
    schedule = pipelining.Schedule1F1B(stage, 4, loss_fn=loss)
    schedule.step(inputs) if rank == 0 else schedule.step(target=targets)
    loss(whole(inputs), targets).backward()
    torch.testing.assert_close(model[rank].weight.grad, whole[rank].weight.grad)


def main(rank, store):
    os.environ["TRANSDUCT_HOST_ID"] = str(rank // 2)
    dist.init_process_group("transduct", f"file://{store}", timedelta(seconds=60), 3, rank)
    pair = dist.new_group([0, 1])
    for name, function in CHECKS.items():
        function(rank, pair)
        dist.barrier()
        print("passed", name, flush=True)
    if rank == 1:
        with pytest.raises(RuntimeError, match="rank 0 has closed"):
            dist.recv(torch.zeros(1), 0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
