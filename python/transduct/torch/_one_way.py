"""CUDA messages between hosts, on an inner backend for each direction."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


class OneWayBackends:
    """Messages to higher ranks use one backend, and those to lower ranks another.

    NCCL runs a pair's calls in order on one stream, and PyTorch groups a batch only for its own
    process groups. On one backend, two ranks that both send first would wait for each other.
    """

    def __init__(self, rank: int, make_backend: Callable[[str], Any]) -> None:
        self._rank = rank
        self._upward, self._downward = make_backend("upward"), make_backend("downward")
        self._connected: set[int] = set()

    def start(self, sending: bool, tensor: torch.Tensor, peer: int, tag: int) -> dist.Work:
        """Start a send or a receive of a contiguous tensor."""
        if peer not in self._connected:
            self._connect(peer, tensor.device)
        return self._start(sending, tensor, peer, tag)

    def shutdown(self) -> None:
        """Shut both backends down."""
        self._upward.shutdown()
        self._downward.shutdown()

    def abort(self) -> None:
        """Abort both backends."""
        self._upward.abort()
        self._downward.abort()

    def _connect(self, peer: int, device: torch.device) -> None:
        """A first call blocks until the peer makes its own, so both connect in the same order."""
        is_lower = self._rank < peer
        for sending in (is_lower, not is_lower):
            self._start(sending, torch.empty(1, device=device), peer, 0).wait()
        self._connected.add(peer)

    def _start(self, sending: bool, tensor: torch.Tensor, peer: int, tag: int) -> dist.Work:
        backend = self._upward if sending == (self._rank < peer) else self._downward
        work: dist.Work = (backend.send if sending else backend.recv)([tensor], peer, tag)
        return work
