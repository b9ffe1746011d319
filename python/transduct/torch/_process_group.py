"""A process group whose messages within a host use our channels."""

import math
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from transduct import _core
from transduct._comm.message import export_tensor

_RECORD_BYTES = 256  # Fixed, so that ranks of different versions can still name the mismatch.


def _current_stream(device: torch.device) -> _core.Stream:
    stream = torch.cuda.current_stream(device)
    return _core.Stream.wrap(stream.cuda_stream, device.index, stream)


class Work(dist.Work):
    """A send or a receive that goes on whether or not anybody waits for it."""

    __slots__ = ("_engine", "_gpu", "_operation", "_peer")

    def __init__(
        self, engine: _core.Engine, operation: _core.Operation, peer: int, gpu: torch.device | None
    ) -> None:
        super().__init__()
        self._engine, self._operation, self._peer, self._gpu = engine, operation, peer, gpu

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Block until done. For a CUDA tensor and no timeout, only the current stream waits."""
        if self._gpu is not None and not timeout:
            self._engine.wait_on(self._operation, _current_stream(self._gpu))
        elif not self._engine.wait(
            self._operation, timeout.total_seconds() if timeout else math.inf
        ):
            raise RuntimeError(f"wait: timed out after {timeout} waiting for rank {self._peer}")
        return True

    def is_completed(self) -> bool:
        """Whether it has ended, in success or failure."""
        return self._operation.done()

    def is_success(self) -> bool:
        """Whether it has not failed so far."""
        return self._operation.failure() is None

    def exception(self) -> RuntimeError | None:
        """Its failure, if it has failed."""
        message = self._operation.failure()
        return None if message is None else RuntimeError(message)


class _Finished(dist.Work):
    """Stands for every transfer that succeeds within its call, since making a Work is slow."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Return at once."""
        return True

    def is_completed(self) -> bool:
        """Always True."""
        return True


class ProcessGroup(dist.ProcessGroup):
    """All that is not overridden here goes to the Gloo and NCCL backends that it registers."""

    def __init__(self, options: Any, nccl_options: Any) -> None:
        rank, size, timeout = options.group_rank, options.group_size, options.timeout
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._rank: int = rank
        self._finished = _Finished()
        self._gpu: torch.device | None = None
        kinds = dist.ProcessGroup.BackendType
        gloo = dist.ProcessGroupGloo(PrefixStore("gloo", options.store), rank, size, timeout)
        self._set_default_backend(kinds.GLOO)
        self._register_backend(torch.device("cpu"), kinds.GLOO, gloo)
        has_cuda = torch.cuda.is_available()
        if has_cuda and dist.is_nccl_available():
            nccl_options = nccl_options or dist.ProcessGroupNCCL.Options()
            nccl_options._timeout = timeout
            nccl_options.global_ranks_in_group = options.global_ranks_in_group
            nccl_options.group_name = options.group_id
            store = PrefixStore("nccl", options.store)
            nccl = dist.ProcessGroupNCCL(store, rank, size, nccl_options)
            self._register_backend(torch.device("cuda"), kinds.NCCL, nccl)
        else:
            self._register_backend(torch.device("cuda"), kinds.GLOO, gloo)
        self._engine = _core.Engine.meet_through(
            rank, size, timeout.total_seconds(), has_cuda, self._all_gather
        )
        self._other_hosts = frozenset(self._engine.other_hosts())

    def rank(self) -> int:
        """This process's rank. Cached, because every `dist.send` asks and the base is slow."""
        return self._rank

    def getBackendName(self) -> str:
        """What `name()` returns."""
        return "transduct"

    def send(self, tensors: list[torch.Tensor], dstRank: int, tag: int) -> dist.Work:
        """Start a send."""
        (tensor,) = tensors
        if dstRank in self._other_hosts:
            inner: Any = self._get_backend(tensor.device)
            return inner.send([tensor.contiguous()], dstRank, tag)  # type: ignore[no-any-return]
        return self._start(True, tensor, dstRank, tag)

    def recv(self, tensors: list[torch.Tensor], srcRank: int, tag: int) -> dist.Work:
        """Start a receive."""
        (tensor,) = tensors
        if srcRank in self._other_hosts:
            inner: Any = self._get_backend(tensor.device)
            return inner.recv(tensors, srcRank, tag)  # type: ignore[no-any-return]
        return self._start(False, tensor, srcRank, tag)

    def recv_anysource(self, tensors: list[torch.Tensor], tag: int) -> dist.Work:
        """Refused, as by NCCL: messages match in the order of each pair's calls."""
        raise ValueError("recv: the transduct backend needs src")

    def shutdown(self) -> None:
        """Leave the job. Messages that were sent can still be received; pending ones fail."""
        if self._gpu is not None:
            # `send` and `wait` have only held a stream, so their transfers may not have ended.
            torch.cuda.synchronize(self._gpu)
        self._engine.close(False)
        super().shutdown()

    def abort(self) -> None:
        """Fail all pending and later transfers."""
        self._engine.abort()
        super().abort()

    def _start(self, sending: bool, tensor: torch.Tensor, peer: int, tag: int) -> dist.Work:
        gpu = tensor.device if tensor.is_cuda else None
        stream = None if gpu is None else _current_stream(gpu)
        capsule = export_tensor(torch, tensor, "send" if sending else "recv")
        operation = self._engine.start(sending, capsule, peer, tag, stream)
        if gpu is not None:
            self._gpu = gpu
        return self._finished if operation is None else Work(self._engine, operation, peer, gpu)

    def _all_gather(self, record: bytes) -> list[bytes]:
        padded = (bytes([len(record)]) + record).ljust(_RECORD_BYTES, b"\0")
        own = torch.tensor(list(padded), dtype=torch.uint8, device="cpu")
        rows = [torch.empty_like(own) for _ in range(self.size())]
        self.allgather([rows], [own]).wait()
        return [bytes(row[1 : 1 + row[0]]) for row in map(torch.Tensor.tolist, rows)]
