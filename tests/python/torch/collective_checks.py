"""Checks for distributed_ranks.py of collectives, groups, and the wrappers that use them."""

import copy
import inspect
from fractions import Fraction

import pytest
import torch
import torch.distributed as dist

from distributed_job import GROUPS, TIMEOUT, check, noise


@check
def collectives_on_temporaries(rank, pair):
    for step in range(500) if rank < 2 else ():
        dist.all_reduce(torch.ones(4), group=pair)
        if step % 3 == 0:
            dist.broadcast(torch.ones(4), 0, pair)
    dist.all_reduce(total := torch.ones(4))
    assert total.tolist() == [3] * 4


@check
def mean_of_integers(rank, pair):
    dist.all_reduce(mean := torch.tensor([rank**2, -(rank**2), 2**60 + 1]), dist.ReduceOp.AVG)
    assert mean.tolist() == [1, -1, 2**60 + 1]
    for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        rows = [(high,) * 3, (low,) * 3, (high, high, 1), (low, low, 1), (low, high, 0)]
        mean = torch.tensor([row[rank] for row in rows], dtype=dtype)
        work = dist.all_reduce(mean, dist.ReduceOp.AVG, async_op=True)
        assert work.get_future().wait()[0] is mean
        assert mean.tolist() == [int(Fraction(sum(row), 3)) for row in rows]


def collective_results(rank, group):
    """What every other collective and the functional ones give."""
    import torch.distributed._functional_collectives as functional

    own = torch.arange(6.0) + 10 * rank
    whole, part, mixed, one = torch.zeros(18), torch.zeros(2), torch.zeros(6), torch.zeros(2)
    gathered = [torch.zeros(6) for _ in range(3)]
    dist.all_gather_into_tensor(whole, own, group)
    dist.reduce_scatter_tensor(part, own, group=group)
    dist.all_to_all_single(mixed, own, group=group)
    dist.scatter(one, list(own.chunk(3)) if rank == 1 else None, 1, group)
    dist.gather(own, gathered if rank == 2 else None, 2, group)
    with dist._coalescing_manager(group):
        dist.all_reduce(coalesced := own.clone(), group=group)
    dist.all_reduce(mean := own.clone(), dist.ReduceOp.AVG, group)
    (future,) = dist.all_reduce(own.clone(), group=group, async_op=True).get_future().wait()
    group.monitored_barrier(TIMEOUT)
    return [
        *(whole, part, mixed, one, *gathered, coalesced, mean, future),
        functional.all_reduce(own, "sum", group) + 0,
        functional.all_gather_tensor(own, 0, group) + 0,
        functional.reduce_scatter_tensor(own, "sum", 0, group) + 0,
    ]


@check
def the_rest_of_the_interface(rank, pair):
    world, gloo = dist.group.WORLD, dist.new_group(backend="gloo")
    torch.testing.assert_close(collective_results(rank, world), collective_results(rank, gloo))
    world.get_group_store().set(f"key {rank}", "value")
    with pytest.raises(NotImplementedError, match="merge_remote_group"):
        world.merge_remote_group(dist.HashStore(), 3)
    half = GROUPS["local"].split_group([2, 0], group_name="half")
    if rank == 1:
        assert half is None
        return
    assert (half.name(), half.group_name, half.size()) == ("transduct", "half", 2)
    sent = half.send([torch.tensor([rank])], 1 - half.rank(), 0)
    work = half.recv_anysource([received := torch.tensor([-1])], 0)
    assert work.wait() and sent.wait() and (work._source_rank(), received) == (rank // 2, 2 - rank)
    with pytest.raises(NotImplementedError, match="get_future"):
        work.get_future()
    half.shutdown()


@check
def splitting_by_torch_distributed(rank, pair):
    if "backend" not in inspect.signature(dist.split_group).parameters:
        return  # Older versions split only groups that have a GPU.
    for backend in (None, "transduct", "cpu:transduct"):
        part = dist.split_group(GROUPS["local"], [[0, 2], [1]], TIMEOUT, backend=backend)
        dist.all_reduce(total := torch.tensor(rank + 1), group=part)
        assert total == (2 if rank == 1 else 4) and part.name() == "transduct"
        if rank != 1:
            work = dist.isend(torch.tensor(rank), 2 - rank, part)
            assert dist.recv(total, group=part) == total == 2 - rank and work.wait()
        dist.destroy_process_group(part)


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
    if rank == 2 or torch.__version__ < (2, 10):  # Its stages send an int64 to receive a float32.
        return
    from torch.distributed import pipelining  # It takes seconds, so only those who need it do.

    model, whole = models()
    inputs, targets, loss = noise(8, 8), noise(8, 4), torch.nn.MSELoss()
    stage = pipelining.PipelineStage(model[rank], rank, 2, torch.device("cpu"), group=pair)
    schedule = pipelining.Schedule1F1B(stage, 4, loss_fn=loss)
    schedule.step(inputs) if rank == 0 else schedule.step(target=targets)
    loss(whole(inputs), targets).backward()
    torch.testing.assert_close(model[rank].weight.grad, whole[rank].weight.grad)
