"""One rank of test_communicator_cuda.py. With a single GPU, both ranks share it."""

import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import transduct
import transduct.torch

LARGE = 20_000_003  # Of int32: five times round the ring.


def counting(count, start=0):
    return torch.arange(start, start + count, dtype=torch.int32, device="cuda")


def stream_order(comm):
    """Slow kernels before each transfer, and writes straight after it, with no host waits."""
    side = torch.cuda.Stream()
    stream = transduct.Stream.wrap(side)
    with torch.cuda.stream(side):
        sizes = (0, 1, 1000, 131_073, LARGE)
        expected = [counting(count, 7) for count in sizes]
        buffers = [torch.zeros_like(values) for values in expected]
        seen = [torch.zeros_like(values) for values in expected]
        # CUDA may wait for a held stream before it loads a kernel.
        torch.cuda._sleep(1)
        for buffer in buffers:
            buffer.fill_(-1)
        for values, buffer, copy in zip(expected, buffers, seen, strict=True):
            torch.cuda._sleep(20_000_000)
            if comm.rank == 0:
                comm.send(buffer.copy_(values), 1, stream)
            else:
                comm.recv(buffer.fill_(-1), 0, stream)
            copy.copy_(buffer)
            buffer.fill_(-1)
    stream.synchronize()
    assert all(map(torch.equal, seen, expected))


def groups_and_strides(comm):
    peer = 1 - comm.rank
    own, theirs = (counting(3000 * 2001, rank).view(3000, 2001).T for rank in (comm.rank, peer))
    from_peer, from_self = torch.zeros_like(own), torch.zeros(2001, 3000).to(own)
    with comm.group():
        comm.send(own, peer, tag=1)
        comm.send(own, comm.rank)
        comm.recv(from_peer, peer, tag=1)
        comm.recv(from_self, comm.rank)
    assert torch.equal(from_peer, theirs) and torch.equal(from_self, own)


def mismatch(comm):
    stream, buffer = transduct.Stream("cuda"), counting(36, comm.rank)
    torch.cuda.synchronize()
    if comm.rank == 0:
        comm.send(buffer[:35], 1)
        comm.send(buffer, 1)
        return
    comm.recv(buffer, 0, stream)
    with pytest.raises(RuntimeError, match=r"35 int32 .* 36 int32"):
        stream.synchronize()
    assert torch.equal(buffer, counting(36, 1))
    comm.recv(buffer, 0)
    assert torch.equal(buffer, counting(36))


def host_peer(rank, folder):
    with transduct.Communicator(rank, 2, folder, 30, device=("cuda", "cpu")[rank]) as comm:
        values = counting(1_000_001).to(comm.device)
        received = torch.zeros_like(values)
        with comm.group():
            comm.send(values, 1 - rank)
            comm.recv(received, 1 - rank)
        assert torch.equal(received, values)


def backend(rank, folder):
    dist.init_process_group("transduct", f"file://{folder}/store", timedelta(seconds=30), 2, rank)
    sent, received, expected = counting(LARGE, rank), counting(LARGE, 9), counting(LARGE, 1 - rank)
    exchange = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()
    assert torch.equal(received, expected)
    torch.cuda._sleep(200_000_000)  # The last message is still queued when its group is destroyed.
    dist.send(sent, 1) if rank == 0 else dist.recv(sent, 0)
    dist.destroy_process_group()
    assert torch.equal(sent, counting(LARGE))


def death(comm):
    """A held stream is let go."""
    if comm.rank == 0:
        os._exit(0)
    stream, buffer = transduct.Stream("cuda"), counting(1)
    with pytest.raises(RuntimeError, match="rank 0 has died"):
        comm.recv(buffer, 0, stream)
        stream.synchronize()


def main(rank, folder):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    comm = transduct.Communicator(rank, 2, folder, 30, name="devices", device="cuda")
    for check in (stream_order, groups_and_strides, mismatch):
        check(comm)
    host_peer(rank, folder)
    backend(rank, folder)
    death(comm)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
