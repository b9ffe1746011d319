"""Seeded random operations on the torch.distributed backend, with every result checked.

    python tests/python/torch/soak.py --operations 200000
    python tests/python/torch/soak.py --kills 100 --hosts 2

All ranks draw the same operations. They are forked, so the parent must not have computed anything.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import re
import tempfile
import time
from datetime import timedelta

import torch
import torch._dynamo  # DistributedDataParallel would import it in every rank.
import torch.distributed as dist

import transduct.torch  # noqa: F401

FORK = multiprocessing.get_context("fork")
TIMEOUT = timedelta(seconds=200)  # A hang becomes an error.


class Rank:
    hosts = 1

    def __init__(self, rank, size, seed, store):
        torch.set_num_threads(1)
        os.environ["TRANSDUCT_HOST_ID"] = str(rank % self.hosts)
        dist.init_process_group("transduct", f"file://{store}", TIMEOUT, size, rank)
        self.rank, self.size, self.seed = rank, size, seed
        subsets = sorted({(0, size - 1), tuple(range(size))[-3:]})
        self.groups = [(list(range(size)), None)]
        self.groups += [(list(ranks), dist.new_group(list(ranks), TIMEOUT)) for ranks in subsets]
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))

    def do(self, step):
        self.step, self.random = step, random.Random(f"{self.seed} {step}")
        (operation,) = self.random.choices(list(WEIGHTS), WEIGHTS.values())
        ranks, group = self.groups[0] if operation is ddp_step else self.random.choice(self.groups)
        if self.rank in ranks:
            operation(self, ranks, group)

    def count(self):
        """Mostly short, and sometimes more than a ring holds."""
        return self.random.randrange(self.random.choices([4, 9000, 300_000], [80, 19, 1])[0])

    def values(self, count, owner, index=0):
        return torch.arange(count, dtype=torch.int32) + (self.step * 64 + index * 8 + owner)

    def expect(self, got, count, owner, index=0):
        assert torch.equal(got, self.values(count, owner, index)), f"step {self.step}"


def blank(count):
    return torch.full((count,), -1, dtype=torch.int32)


def on_temporaries(self, ranks, group):
    dist.all_reduce(torch.ones(4), group=group)
    dist.broadcast(torch.ones(4), ranks[0], group)


def all_reduce(self, ranks, group):
    count = self.count()
    total = self.values(count, self.rank)
    dist.all_reduce(total, group=group, async_op=True).wait()
    assert torch.equal(total, sum(self.values(count, rank) for rank in ranks))


def broadcast_and_gather(self, ranks, group):
    count, root = self.count(), self.random.choice(ranks)
    dist.broadcast(shared := self.values(count, self.rank), root, group)
    self.expect(shared, count, root)
    dist.all_gather(parts := [blank(3) for _ in ranks], self.values(3, self.rank), group)
    for rank, part in zip(ranks, parts, strict=True):
        self.expect(part, 3, rank)


def objects(self, ranks, group):
    dist.all_gather_object(gathered := [None] * len(ranks), (self.rank, self.step), group)
    assert gathered == [(rank, self.step) for rank in ranks]
    sender, receiver = self.random.sample(ranks, 2)
    if self.rank == sender:
        dist.send_object_list([{"step": self.step}], receiver, group)
    elif self.rank == receiver:
        dist.recv_object_list(received := [None], sender, group)
        assert received == [{"step": self.step}]


def tags(self, ranks, group):
    """Messages with one tag keep their order, and the tags are received in any order."""
    sender, receiver = self.random.sample(ranks, 2)
    sent = [(self.random.randrange(3), index, self.count()) for index in range(4)]
    places = self.random.sample(range(3), 3)
    if self.rank == sender:
        works = [dist.isend(self.values(n, sender, i), receiver, group, tag) for tag, i, n in sent]
        for work in works:
            work.wait()
    elif self.rank == receiver:
        for tag, index, count in sorted(sent, key=lambda message: places[message[0]]):
            dist.recv(received := blank(count), sender, group, tag)
            self.expect(received, count, sender, index)


def any_source(self, ranks, group):
    count, root, tag = self.count(), self.random.choice(ranks), 10 + self.step
    if self.rank != root:
        dist.send(self.values(count, self.rank), root, group, tag)
        return
    missing = set(ranks) - {root}
    while missing:
        sender = dist.recv(received := blank(count), group=group, tag=tag)
        missing.remove(sender)
        self.expect(received, count, sender)


def ring(self, ranks, group):
    count, place = self.count(), ranks.index(self.rank)
    after, before = ranks[(place + 1) % len(ranks)], ranks[place - 1]
    received = blank(2 * count)[::2]
    send = dist.P2POp(dist.isend, self.values(count, self.rank), after, group)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, before, group)]):
        work.wait()
    self.expect(received, count, before)


def ddp_step(self, ranks, group):
    self.model.zero_grad()
    self.model(torch.full((4,), float(self.rank + self.step % 7))).backward()
    mean = (self.size - 1) / 2 + self.step % 7
    assert torch.allclose(self.model.module.weight.grad, torch.full((1, 4), mean))


WEIGHTS = {
    **{on_temporaries: 2, all_reduce: 2, broadcast_and_gather: 1, objects: 1, ddp_step: 1},
    **{tags: 5, any_source: 4, ring: 4},
}


def start_ranks(size, seed, folder, body, *arguments):
    def main(rank):
        body(Rank(rank, size, seed, f"{folder}/store"), *arguments)
        if dist.is_initialized():
            dist.destroy_process_group()

    ranks = [FORK.Process(target=main, args=(rank,), daemon=True) for rank in range(size)]
    for rank in ranks:
        rank.start()
    return ranks


def run_steps(rank, steps):
    for step in range(steps):
        rank.do(step)


def soak(size, seed, steps):
    with tempfile.TemporaryDirectory() as folder:
        ranks = start_ranks(size, seed, folder, run_steps, steps)
        for rank in ranks:
            rank.join(3 * TIMEOUT.seconds)
    assert [rank.exitcode for rank in ranks] == [0] * size


def run_until_error(rank, ready, errors):
    ready.wait(TIMEOUT.seconds)
    for step in itertools.count():
        began = time.monotonic()
        try:
            rank.do(step)
        except RuntimeError as error:
            errors.put((began, time.monotonic(), str(error)))
            # Only here does this count as a failure. After the handler it would be an orderly end,
            # and a group without the victim would go on waiting for a message from any source.
            dist.destroy_process_group()
            return


def kill_one(seed):
    """For each survivor, its error and the seconds for which the failing operation waited."""
    draw = random.Random(seed)
    size = draw.randint(2, 4)
    victim, ready, errors = draw.randrange(size), FORK.Barrier(size + 1), FORK.Queue()
    with tempfile.TemporaryDirectory() as folder:
        ranks = start_ranks(size, seed, folder, run_until_error, ready, errors)
        ready.wait(TIMEOUT.seconds)
        time.sleep(draw.uniform(0.01, 0.2))
        ranks[victim].kill()
        killed = time.monotonic()
        reports = [errors.get(timeout=2 * TIMEOUT.seconds) for _ in range(size - 1)]
        for rank in ranks:
            rank.join(3 * TIMEOUT.seconds)
    assert [rank.exitcode for rank in ranks].count(0) == size - 1
    return [(message, ended - max(began, killed)) for began, ended, message in reports]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=0, help="shared by 2, 3 and 4 ranks")
    parser.add_argument("--kills", type=int, default=0)
    parser.add_argument("--within", type=float, default=1, help="seconds until a survivor's error")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hosts", type=int, default=1, help="how many hosts the ranks claim")
    options = parser.parse_args()
    Rank.hosts = options.hosts
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    for size in (2, 3, 4) if options.operations else ():
        steps = -(-options.operations // 3)
        soak(size, options.seed + size, steps)
        print(f"{size} ranks: {steps} operations gave the right results", flush=True)
    reports = [report for n in range(options.kills) for report in kill_one(options.seed + n)]
    unnamed = [message for message, _ in reports if not re.search(r"rank \d (has|was)", message)]
    if reports:
        slowest = max(seconds for _, seconds in reports)
        print(f"{len(reports)} survivors got an error, the slowest after {slowest:.2f} s")
        print(f"{len(unnamed)} errors name no rank", *sorted(set(unnamed)), sep="\n")
        assert not unnamed and slowest < options.within


if __name__ == "__main__":
    main()
