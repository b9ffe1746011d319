"""The process group of the "transduct" backend, which chooses a route for each message."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from transduct import _core
from transduct._comm.message import check_tensor, export_tensor
from transduct._runtime.process_exit import call_at_exit, is_failing
from transduct._torch_internals import name_group, timeout_of
from transduct.torch._distributed.collectives import CollectiveGroup
from transduct.torch._distributed.gloo_message import GlooRoute
from transduct.torch._distributed.gloo_work import GlooTransfer, GlooWork, WaitThreads
from transduct.torch._distributed.inner_backends import (
    Membership,
    has_nccl,
    make_gloo,
    make_one_way_nccl,
)
from transduct.torch._distributed.one_way import OneWayBackends
from transduct.torch._distributed.work import (
    DeviceWork,
    Finished,
    HostWork,
    InnerWork,
    StridedWork,
    current_stream,
    name_departures,
    naming_departures,
    refuse,
)


class ProcessGroup(CollectiveGroup):
    """Routes each send and receive. The base class hands the collectives to Gloo and NCCL.

    - CPU tensors go through our channels (`_core.Matcher`): shared memory within a host, and TCP
      between hosts.
    - If those channels do not reach other hosts (see `make_matcher`), all CPU tensors go through
      Gloo, because a receive from any source must find all messages in one place.
    - CUDA tensors go through our CUDA transport (`_core.Engine`) within a host, and through NCCL
      between hosts.
    """

    def __init__(self, member: Membership, nccl_options: Any = None) -> None:
        super().__init__(member, nccl_options)
        self._rank = member.rank
        self._other_hosts = frozenset(self._matcher.other_hosts())
        self._finished: dict[int, Finished] = {}
        self._splits: dict[str, int] = {}
        self._engine: _core.Engine | None = None
        has_cuda = torch.cuda.is_available()
        if any(record == b"cuda" for record in self._gather_records(b"cuda" if has_cuda else b"")):
            self._engine = _core.Engine.meet_through(
                member.rank, member.size, member.timeout.total_seconds(), self._gather_records
            )
        self._one_way: OneWayBackends | None = None
        if self._other_hosts and has_nccl():
            self._one_way = OneWayBackends(member.rank, partial(make_one_way_nccl, member))
        self._route: GlooRoute | None = None
        if not self._matcher_reaches_all:
            self._route = GlooRoute(make_gloo(member, "envelopes"), self._inner)
        self._threads = WaitThreads()
        # Without this, a rank that exits in order would look to its peers as if it had died.
        call_at_exit(self, self._leave)

    def rank(self) -> int:
        """This process's rank. Every `dist.send` asks for it, and the base class is slow."""
        return self._rank

    def getBackendName(self) -> str:
        """What `name()` returns."""
        return "transduct"

    def send(self, tensors: list[torch.Tensor], dstRank: int, tag: int) -> dist.Work:
        """Start a send."""
        return self._start(True, tensors, dstRank, tag)

    def recv(self, tensors: list[torch.Tensor], srcRank: int, tag: int) -> dist.Work:
        """Start a receive of the oldest message with this tag from `srcRank`."""
        return self._start(False, tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[torch.Tensor], tag: int) -> dist.Work:
        """Start a receive of the oldest message with this tag."""
        return self._start(False, tensors, None, tag)

    def end_coalescing(self, device: torch.device) -> dist.Work:
        """End the block, and start its messages to the ranks of other hosts that are new."""
        work = super().end_coalescing(device)
        if self._one_way is not None:
            self._one_way.end_batch()
        return work

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> Any:
        """A group of these ranks, or None for a rank that is not among them.

        Like every group of ours it serves the CPU and CUDA, whichever `device_types` asks for.
        """
        for device in map(torch.device, device_types or ()):
            if device.type not in ("cpu", "cuda"):
                raise ValueError(f"split_group: the group has no backend for {device.type}")
        ranks, parent = list(ranks), self._member
        if len(set(ranks)) != len(ranks) or not set(ranks) <= set(range(parent.size)):
            raise ValueError(f"split_group: {ranks} must be distinct ranks below {parent.size}")
        if self._rank not in ranks:
            return None
        name = group_name or f"{parent.name}:split:{ranks}"
        self._splits[name] = self._splits.get(name, 0) + 1
        member = parent.subset(ranks, name, f"{name}/{self._splits[name]}")
        member = replace(member, timeout=timeout or timeout_of(self._gloo_options))
        is_for_nccl = has_nccl() and isinstance(opts, dist.ProcessGroupNCCL.Options)
        group: Any = ProcessGroup(member, opts if is_for_nccl else None)
        name_group(group, name, group_desc or f"{self.group_desc}:split")
        return group

    def shutdown(self) -> None:
        """Leave the job. Messages whose sends have ended can be received; pending ones fail."""
        self._leave(is_failing())
        if self._engine is not None:
            # `Work.wait` only makes a stream wait, so awaited transfers may still be running.
            self._engine.close_after_awaited()
        if self._one_way is not None:
            self._one_way.shutdown()
        self._inner.shutdown()

    def abort(self) -> None:
        """Fail all pending and later transfers."""
        self._leave(failed=True)
        for part in (self._engine, self._one_way, self._inner):
            if part is not None:
                part.abort()

    def _start(
        self, sending: bool, tensors: list[torch.Tensor], peer: int | None, tag: int
    ) -> dist.Work:
        call = "send" if sending else "recv"
        if len(tensors) != 1:
            raise ValueError(f"{call} takes one tensor, not {len(tensors)}")
        tensor = tensors[0]
        if type(tensor) is not torch.Tensor:
            tensor = _plain(tensor, call)
        if tensor.is_cuda:
            work = self._start_on_device(sending, tensor, peer, tag)
        elif not self._matcher_reaches_all and peer != self._rank:
            work = self._start_on_gloo(sending, tensor, peer, tag)
        elif operation := self._matcher.start(
            sending, *export_tensor(torch, tensor, call), peer, tag
        ):
            work = HostWork(self._matcher, operation, self._gloo_options)
        else:
            assert peer is not None
            return self._finished_with(peer)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _start_on_device(
        self, sending: bool, tensor: torch.Tensor, peer: int | None, tag: int
    ) -> dist.Work:
        if peer is None:
            refuse("recv of a CUDA tensor without src")
        if peer in self._other_hosts:
            start = partial(self._start_on_nccl, sending, tensor, peer, tag)
            if self._batch is None or self._one_way is None:
                return start()
            return self._one_way.in_batch(peer, tensor.device, start)
        assert self._engine is not None
        exported = export_tensor(torch, tensor, "send" if sending else "recv")
        operation = self._engine.start(sending, *exported, peer, tag, current_stream(tensor.device))
        if operation is None:
            return self._finished_with(peer)
        return DeviceWork(self._engine, operation, tensor.device)

    def _start_on_nccl(self, sending: bool, tensor: torch.Tensor, peer: int, tag: int) -> dist.Work:
        if self._one_way is None:
            refuse("CUDA messages between hosts without NCCL")
        check_tensor(torch, tensor, "send" if sending else "recv")
        packed = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
        with naming_departures(self._matcher):
            work = self._one_way.start(sending, packed, peer, tag)
        if sending or packed is tensor:
            return InnerWork(work, self._matcher)
        return StridedWork(work, self._matcher, tensor, packed)

    def _start_on_gloo(
        self, sending: bool, tensor: torch.Tensor, peer: int | None, tag: int
    ) -> dist.Work:
        if peer is not None and not 0 <= peer < self._member.size:
            raise ValueError(f"the peer is rank {peer}, but the group has {self._member.size}")
        if self._route is None:
            raise RuntimeError("the process group was destroyed or aborted")
        check_tensor(torch, tensor, "send" if sending else "recv")
        try:  # Quicker than the context manager `naming_departures`.
            transfer = GlooTransfer(self._route.start(sending, tensor, peer, tag), self._matcher)
        except RuntimeError as error:
            name_departures(error, self._matcher)
            raise
        if not sending:
            self._threads.start_soon(transfer)
        return GlooWork(transfer, self._threads, self._gloo_options)

    def _leave(self, failed: bool) -> None:
        """End this rank's CPU messages, and tell its peers.

        If this rank has `failed`, the peers' receives from any source fail. Otherwise they go on
        waiting for other senders.
        """
        if failed:
            self._matcher.abort()
        else:
            self._matcher.close()
        self._threads.stop()
        self._route = None

    def _finished_with(self, peer: int) -> Finished:
        if peer not in self._finished:
            self._finished[peer] = Finished(peer)
        return self._finished[peer]


def _plain(tensor: torch.Tensor, call: str) -> torch.Tensor:
    """The tensor that holds the data of a subclass's instance."""
    if hasattr(tensor, "trigger_wait"):  # The result of a functional collective.
        return tensor.trigger_wait()  # type: ignore[no-any-return]
    if hasattr(tensor, "__tensor_flatten__"):
        raise TypeError(f"{call}: a {type(tensor).__name__} only wraps its data; pass that tensor")
    return tensor
