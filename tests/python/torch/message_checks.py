"""Checks for distributed_ranks.py of sends and receives."""

import itertools
import os
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from distributed_job import GROUPS, TIMEOUT, check, every_route, noise
from transduct.torch._distributed import matchers
from transduct.torch._distributed.gloo_work import GlooWork


@check
def messages_between_hosts_take_tcp_unless_a_rank_has_chosen_gloos_transport(rank, pair):
    for group, through_gloo in zip(every_route(), (False, False, True), strict=True):
        work = dist.irecv(torch.zeros(1), (rank + 1) % 3, group)
        dist.barrier()
        dist.send(torch.ones(1), (rank - 1) % 3, group)
        assert work.wait()
        assert isinstance(work, GlooWork) == through_gloo


@check
def a_group_whose_ranks_do_not_reach_one_another_uses_gloo(rank, pair):
    with (
        mock.patch.dict(os.environ, TRANSDUCT_HOST_ID=str(rank)),
        mock.patch.object(matchers, "_name_for_gloo", lambda: "" if rank == 2 else "127.0.0.1"),
    ):
        group = dist.new_group(timeout=TIMEOUT)
    work = dist.isend(torch.tensor(rank), (rank + 1) % 3, group)
    assert dist.recv(received := torch.tensor(-1), group=group) == received == (rank - 1) % 3
    assert isinstance(work, GlooWork) and work.wait()


@check
def dtypes_and_strides(rank, pair):
    for group in every_route():
        dtypes = (torch.bfloat16, torch.int16, torch.bool, torch.complex64, torch.float8_e5m2)
        for dtype, rows in itertools.product(dtypes, (3, 300)):
            expected = (noise(rows, 500).relu() * 9).to(dtype).T
            if rank == 0:
                dist.send(expected, 2, group, tag=4)
            elif rank == 2:
                received = torch.zeros(500, 2 * rows, dtype=dtype)[:, ::2]
                assert dist.recv(received, 0, group, tag=4) == 0
                assert torch.equal(received.to(torch.complex64), expected.to(torch.complex64))


@check
def dtypes_that_have_few_operators(rank, pair):
    sent = torch.arange(200, dtype=torch.uint8)
    for group, dtype in itertools.product(every_route(), (torch.complex32, torch.float4_e2m1fn_x2)):
        if rank == 0:
            dist.send(sent.view(dtype), 2, group)
        elif rank == 2:
            dist.recv((received := torch.zeros_like(sent)).view(dtype), 0, group)
            assert torch.equal(received, sent)


@check
def a_mismatch_is_an_error_and_drops_only_that_message(rank, pair):
    shapes = [(35, 36), (36, 35), (0, 1), (1, 0), (9, 70_000), (70_000, 9), (200_000, 200_001)]
    cases = [(sent, expected, torch.float32) for sent, expected in shapes]
    cases += [(35, 35, torch.int32), (70_000, 140_000, torch.float16)]  # The same bytes.
    for group, (sent, expected, dtype) in itertools.product(every_route(), cases):
        name = str(dtype).removeprefix("torch.")
        words = f"rank 0: mismatch: {sent} float32 with tag 5 sent, but {expected} {name} with"
        for way in ("named", "any source", "batch"):
            if rank == 0:
                dist.send(torch.ones(sent), 2, group, 5)
                dist.send(noise(sent), 2, group, 5)
            elif rank == 2:
                received, after = torch.zeros(expected, dtype=dtype), torch.zeros(sent)
                if way == "batch":
                    both = [dist.P2POp(dist.irecv, x, 0, group, 5) for x in (received, after)]
                    works = dist.batch_isend_irecv(both)
                else:
                    source = 0 if way == "named" else None
                    works = [dist.irecv(x, source, group, 5) for x in (received, after)]
                with pytest.raises(RuntimeError, match=words.split(": ", way != "named")[-1]):
                    works[0].wait()
                assert works[0].is_completed() and not works[0].is_success() and not received.any()
                assert works[1].wait() and torch.equal(after, noise(sent))


@check
def a_receive_goes_on_before_it_is_awaited(rank, pair):
    for group in every_route():
        work = dist.irecv(received := torch.zeros(300_000), (rank + 1) % 3, group)
        dist.send(noise(300_000, seed=rank), (rank - 1) % 3, group)
        dist.barrier()
        assert work.wait() and torch.equal(received, noise(300_000, seed=(rank + 1) % 3))


@check
def a_receive_does_not_spoil_backward_through_the_rest_of_its_buffer(rank, pair):
    for group, size, step in itertools.product(every_route(), (4, 70_000), (1, 2)):
        if rank == 0:
            dist.send(noise(size), 2, group)
        elif rank == 2:
            rows, weight = torch.ones(2, size * step)[:, ::step], torch.ones(1, requires_grad=True)
            total = (rows[0] * weight).sum()
            dist.recv(rows[1], 0, group)
            total.backward()
            assert weight.grad == size and torch.equal(rows[1], noise(size))


@check
def many_short_receives_take_few_threads(rank, pair):
    received, before = torch.zeros(500), len(os.listdir("/proc/self/task"))
    group = GROUPS["Gloo"]
    if rank == 2:
        works = [dist.irecv(x, 0, group, tag) for tag, x in enumerate(received)]
        time.sleep(0.3)
        assert len(os.listdir("/proc/self/task")) < before + 100
    dist.barrier()
    if rank == 0:
        for work in [dist.isend(x, 2, group, tag) for tag, x in enumerate(noise(500))]:
            work.wait()
    elif rank == 2:
        assert all(work.wait() for work in works) and torch.equal(received, noise(500))


@check
def a_long_message_to_a_short_receive_does_not_hold_its_sender_up(rank, pair):
    for group in every_route():
        work = dist.irecv(torch.zeros(1), (rank + 1) % 3, group)
        dist.send(torch.ones(700_000), (rank - 1) % 3, group)
        with pytest.raises(RuntimeError, match="mismatch"):
            work.wait()


@check
def the_work_of_a_coalescing_block_waits_for_its_messages(rank, pair):
    """Since PyTorch 2.16, `batch_isend_irecv` of CUDA tensors returns only this Work."""
    for group in every_route():
        time.sleep(0.05 * rank)
        with dist._coalescing_manager(group, torch.device("cpu"), async_ops=True) as block:
            dist.isend(noise(300_000, seed=rank), (rank - 1) % 3, group)
            dist.irecv(received := torch.zeros(300_000), (rank + 1) % 3, group)
        (work,) = block.works
        assert work.wait() and work.is_completed() and work.is_success()
        assert torch.equal(received, noise(300_000, seed=(rank + 1) % 3))


@check
def tags_and_any_source(rank, pair):
    for group in every_route():
        for count in (0, 3, 1_000_000):
            if rank > 0:
                sent = {tag: noise(count, seed=tag + rank) for tag in (10, 20)}
                for work in [dist.isend(sent[tag], 0, group, tag) for tag in sent]:
                    work.wait()
            for tag in (20, 10) if rank == 0 else ():
                received = [torch.zeros(count), torch.zeros(count)]
                senders = [dist.recv(tensor, group=group, tag=tag) for tensor in received]
                assert sorted(senders) == [1, 2]
                for sender, tensor in zip(senders, received, strict=True):
                    assert torch.equal(tensor, noise(count, seed=tag + sender))
            dist.barrier()


@check
def unexpected_messages_stay_with_their_sender(rank, pair):
    """They come to 8 MB, and the receiver first wants the message behind them."""
    messages, source = 500, torch.arange(140_000.0)
    if rank == 0:
        works = [dist.isend(source[i : i + 4000], 1, pair, tag=1) for i in range(messages)]
        dist.send(source, 1, pair, tag=2)
        assert sum(work.is_completed() for work in works) * 16_000 <= 2**21
        dist.send(source, 1, pair, tag=3)
        for work in works:
            work.wait()
    elif rank == 1:
        for tag in (2, 3):
            dist.recv(torch.zeros_like(source), 0, pair, tag)
        for i in range(messages):
            dist.recv(received := torch.zeros(4000), 0, pair, tag=1)
            assert received[0] == i


@check
def polling_and_progress_without_waiting(rank, pair):
    for group in every_route():
        poll(rank, group)


def poll(rank, group):
    expected = noise(2_000_000)
    if rank == 1:
        work = dist.irecv(received := torch.zeros(2 * len(expected))[::2], 0, group)
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(timedelta(milliseconds=5))
        assert not work.is_completed()
    dist.barrier()
    if rank == 0:
        dist.isend(expected.clone(), 1, group)  # Both the tensor and the work are dropped.
    elif rank == 1:
        while not work.is_completed():
            time.sleep(0.001)
        assert torch.equal(received, expected) and work.wait()


@check
def only_waits_time_out_and_a_receive_that_is_given_up_takes_nothing(rank, pair):
    def interrupt(*_):
        raise KeyboardInterrupt

    if rank == 1:
        idle = dist.irecv(first := torch.zeros(1), 0, pair)
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            dist.recv(torch.zeros(1), 0, pair)
        pair.set_timeout(timedelta(seconds=0.1))
        with pytest.raises(RuntimeError, match=r"recv from rank 0: timed out after 0\.1 s"):
            dist.recv(torch.zeros(1), 0, pair)
        pair.set_timeout(TIMEOUT)
    dist.barrier()
    for value in (1.0, 2.0) if rank == 0 else ():
        dist.send(torch.tensor([value]), 1, pair)
    if rank == 1:
        idle.wait()
        dist.recv(second := torch.zeros(1), 0, pair)
        assert (first, second) == (1, 2)


@check
def batches_within_and_across_hosts(rank, pair):
    for group in every_route():
        received = [torch.zeros(1_000_000) for _ in range(3)]
        sent = noise(1_000_000, seed=rank)
        sends = [dist.P2POp(dist.isend, sent, peer, group) for peer in range(3)]
        receives = [dist.P2POp(dist.irecv, received[peer], peer, group) for peer in range(3)]
        for work in dist.batch_isend_irecv(sends + receives):
            work.wait()
        for peer in range(3):
            assert torch.equal(received[peer], noise(1_000_000, seed=peer))
