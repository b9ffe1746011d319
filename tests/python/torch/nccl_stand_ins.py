"""Checks for distributed_ranks.py of what we do with NCCL, with Gloo in its place."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from distributed_job import check
from transduct.torch._distributed.inner_backends import make_gloo
from transduct.torch._distributed.one_way import OneWayBackends
from transduct.torch._distributed.work import StridedWork


class InOrder:
    """Gloo under the rules of NCCL: all ranks connect at once, and calls run one after another."""

    def __init__(self, name, *ranks):
        member = dist.group.WORLD._member.subset(list(ranks), name, f"{name} {ranks}")
        self.group, self.stream = make_gloo(member, "gloo"), ThreadPoolExecutor(1)

    def send(self, *arguments):
        return self.queue(self.group.send, arguments)

    def recv(self, *arguments):
        return self.queue(self.group.recv, arguments)

    def queue(self, call, arguments):
        future = self.stream.submit(lambda: call(*arguments).wait())
        return SimpleNamespace(wait=lambda timeout=None: future.result(60))


@check
def ranks_that_both_send_first_need_a_backend_for_each_direction(rank, pair):
    backends = OneWayBackends(rank, partial(InOrder, "exchange"))
    for peer in sorted({0, 1, 2} - {rank}):
        sent, received = torch.full((1000,), float(rank)), torch.zeros(1000)
        for work in (backends.start(True, sent, peer, 0), backends.start(False, received, peer, 0)):
            work.wait()
        assert (received == peer).all()


@check
def the_first_batch_may_form_a_ring(rank, pair):
    backends, received = OneWayBackends(rank, partial(InOrder, "ring")), torch.zeros(3)
    calls = (True, torch.full((3,), float(rank)), (rank + 1) % 3), (False, received, (rank - 1) % 3)
    works = [
        backends.in_batch(call[-1], received.device, partial(backends.start, *call, 0))
        for call in calls
    ]
    with pytest.raises(RuntimeError, match="before its batch has ended"):
        works[1].wait()
    backends.end_batch()
    assert all(work.wait() for work in works) and (received == (rank - 1) % 3).all()


@check
def a_strided_receive_is_unpacked_however_its_end_is_seen(rank, pair):
    """A broadcast of Gloo's stands in for NCCL's receive, whose Work has the same methods."""
    gloo = dist.new_group(backend="gloo")
    for method in ("wait", "is_completed", "synchronize", "block_current_stream", "get_future"):
        tensor, packed = torch.zeros(6)[::2], torch.full((3,), rank + 1.0)
        inner = dist.broadcast(packed, 2, gloo, async_op=True)
        work = StridedWork(inner, dist.group.WORLD._matcher, tensor, packed)
        while getattr(work, method)() is False:
            time.sleep(0.001)
        assert tensor.tolist() == [3] * 3
