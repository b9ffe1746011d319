"""CUDA messages between hosts, on one NCCL backend for each peer and direction."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from transduct.torch._distributed.work import Joined, MessageWork


class _NotStarted(MessageWork):
    """The Work of a message that waits for its batch to end. A batch that raised never ends."""

    def wait(self, timeout: timedelta | None = None) -> NoReturn:
        raise RuntimeError("a message can't be awaited before its batch has ended")


class OneWayBackends:
    """Makes backends of two ranks on first use, by `make_backend(sender, receiver)`.

    In each backend, the sender has rank 0. One backend for the whole group could hang in two ways.
    Since PyTorch 2.16 it has one NCCL communicator, whose first call waits for every rank. And NCCL
    runs a communicator's calls in order, so two ranks that both send first would wait for each
    other.
    """

    def __init__(self, rank: int, make_backend: Callable[[int, int], Any]) -> None:
        self._rank, self._make_backend = rank, make_backend
        self._backends: dict[tuple[bool, int], Any] = {}  # The keys are `(sending, peer)`.
        self._deferred: list[tuple[int, torch.device, Callable[[], dist.Work], Joined]] = []

    def start(self, sending: bool, tensor: torch.Tensor, peer: int, tag: int) -> dist.Work:
        """Start a send or a receive of a contiguous tensor."""
        if (sending, peer) not in self._backends:
            self._connect(peer, tensor.device)
        return self._start(sending, tensor, peer, tag)

    def in_batch(
        self, peer: int, device: torch.device, start: Callable[[], dist.Work]
    ) -> dist.Work:
        """Return the Work of `start()`. If `peer` is not connected, `end_batch` makes that call."""
        if (True, peer) in self._backends:
            return start()
        work = Joined([_NotStarted()])
        self._deferred.append((peer, device, start, work))
        return work

    def end_batch(self) -> None:
        """Connect to the batch's new peers, and start its messages to them.

        Every rank connects in order of rank, so that ranks can't wait in a cycle.
        """
        deferred, self._deferred = self._deferred, []
        for peer, device in sorted({peer: device for peer, device, *_ in deferred}.items()):
            self._connect(peer, device)
        for *_, start, work in deferred:
            work.works = [start()]

    def shutdown(self) -> None:
        """Shut the backends down, in an order that all ranks share, and let go of them."""
        for backend in self._take_all():
            backend.shutdown()

    def abort(self) -> None:
        """Abort the backends, and let go of them."""
        for backend in self._take_all():
            backend.abort()

    def _take_all(self) -> list[Any]:
        backends, self._backends = self._backends, {}
        return [backends[key] for key in sorted(backends, key=lambda key: self._ends(*key))]

    def _ends(self, sending: bool, peer: int) -> tuple[int, int]:
        return (self._rank, peer) if sending else (peer, self._rank)

    def _connect(self, peer: int, device: torch.device) -> None:
        """Make the backends of both directions, and connect each by a first message.

        That message blocks until the peer makes its own call, so both ranks begin with the
        direction from the lower rank.
        """
        is_lower = self._rank < peer
        for sending in (is_lower, not is_lower):
            self._backends[sending, peer] = self._make_backend(*self._ends(sending, peer))
            self._start(sending, torch.empty(1, device=device), peer, 0).wait()

    def _start(self, sending: bool, tensor: torch.Tensor, peer: int, tag: int) -> dist.Work:
        backend = self._backends[sending, peer]
        work: dist.Work = (
            backend.send([tensor], 1, tag) if sending else backend.recv([tensor], 0, tag)
        )
        return work
