"""The base class of our process group, which hands the collectives to Gloo and NCCL."""

import os
import re
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from transduct._torch_internals import (
    HasCoalescing,
    LearnsItsDevice,
    attach_nan_check,
    end_coalescing,
    set_backends,
    start_coalescing,
)
from transduct.torch._distributed.inner_backends import Membership, has_nccl, make_gloo, make_nccl
from transduct.torch._distributed.matchers import make_matcher
from transduct.torch._distributed.work import InnerWork, Joined, Reduced, naming_departures, refuse

# The integer dtypes that Gloo can reduce.
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
# Gathered records are padded to one size, so that ranks of two versions can name the mismatch.
_RECORD_BYTES = 256


class CollectiveGroup(HasCoalescing, LearnsItsDevice, dist.ProcessGroup):
    """Hands every collective to a plain ProcessGroup that has the same backends.

    `dist.ProcessGroup`'s own methods would deadlock here. In a Python subclass they enter Gloo with
    the GIL held, and wait for a lock there. Gloo's worker may have that lock, and need the GIL to
    free a tensor.
    """

    supports_reconfigure = False

    def __init__(self, member: Membership, nccl_options: Any) -> None:
        super().__init__(member.rank, member.size)
        self._member = member
        self._inner: Any = dist.ProcessGroup(member.store, member.rank, member.size)
        gloo = make_gloo(member, "gloo")
        self._gloo_options = gloo.options
        kinds = dist.ProcessGroup.BackendType
        on_cuda: Any = (kinds.GLOO, gloo)
        if has_nccl():
            on_cuda = (kinds.NCCL, make_nccl(member, nccl_options))
        for group in (self, self._inner):
            group.bound_device_id = member.device
            set_backends(group, (kinds.GLOO, gloo), on_cuda)
        if os.environ.get("TORCH_DIST_NAN_CHECK") == "1":  # PyTorch sees only the outer group.
            attach_nan_check(self._inner)
        self._batch: list[dist.Work] | None = None  # The messages of an open coalescing block.
        # The device of an open block, until the block's first collective.
        self._device_to_coalesce: torch.device | None = None
        # The matcher carries the subclass's CPU messages, if it reaches every rank.
        # Here it only names the ranks that have left, when a collective fails.
        self._matcher, self._matcher_reaches_all = make_matcher(member, self._gather_records)

    def get_group_store(self) -> Any:
        """The store through which the group met."""
        return self._member.store

    def merge_remote_group(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """Raise NotImplementedError."""
        refuse("merge_remote_group")

    def reconfigure(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """Raise NotImplementedError."""
        refuse("reconfigure")

    def start_coalescing(self, device: torch.device) -> None:
        """Begin a block whose calls share one Work, as `batch_isend_irecv` does for CUDA tensors.

        The inner backend hears of the block only at its first collective. That backend has no
        part in messages, and NCCL would wait for the ranks that have no such block.
        """
        self._batch, self._device_to_coalesce = [], device

    def end_coalescing(self, device: torch.device) -> dist.Work:
        """End the block. The Work stands for its messages as well as its collectives."""
        works, self._batch = self._batch, None
        if works is None:
            raise RuntimeError("end_coalescing was called without start_coalescing")
        if self._device_to_coalesce is None:
            work = end_coalescing(self._inner, device)
            works += [] if work is None else [InnerWork(work, self._matcher)]
        self._device_to_coalesce = None
        return Joined(works)

    def allreduce(self, *arguments: Any, **keywords: Any) -> Any:
        """Reduce as Gloo does, but also take the mean of integers, which Gloo lacks."""
        if len(arguments) == 2 and _is_mean_of_integers(*arguments):
            return self._average_integers(arguments[0])
        return self._run_collective("allreduce", arguments, keywords)

    def _average_integers(self, tensors: list[torch.Tensor]) -> dist.Work:
        """Replace integer tensors by their mean over the ranks, rounded towards zero.

        Lightning asks for this of every backend that is not named "gloo".
        The sum may not fit any dtype, so the quotients by the size and the remainders are summed.
        """
        size = self._member.size
        wide = [tensor.long() for tensor in tensors]
        parts = [torch.stack([x.div(size, rounding_mode="trunc"), x.fmod(size)]) for x in wide]
        self._run_collective("allreduce", (parts,), {}).wait()
        for tensor, (quotients, remainders) in zip(tensors, parts, strict=True):
            if tensor.dtype == torch.bool:  # True if any is, as in Gloo's sum.
                tensor.copy_(quotients + remainders)
            else:
                floor = quotients + remainders.div(size, rounding_mode="floor")
                tensor.copy_(floor + ((floor < 0) & (remainders % size != 0)))
        return Reduced(tensors)

    def _run_collective(self, name: str, arguments: Any, keywords: Any) -> Any:
        if self._device_to_coalesce is not None:
            device, self._device_to_coalesce = self._device_to_coalesce, None
            start_coalescing(self._inner, device)
        work = getattr(self._inner, name)(*arguments, **keywords)
        return None if work is None else InnerWork(work, self._matcher)

    def monitored_barrier(self, *arguments: Any, **keywords: Any) -> None:
        """Gloo's barrier that names the ranks which do not come."""
        with naming_departures(self._matcher):
            self._inner.monitored_barrier(*arguments, **keywords)

    def _gather_records(self, record: bytes) -> list[bytes]:
        """Return every rank's `record`, in order of rank. Our C++ side meets through this."""
        padded = (bytes([len(record)]) + record).ljust(_RECORD_BYTES, b"\0")
        own = torch.tensor(list(padded), dtype=torch.uint8, device="cpu")
        rows = [torch.empty_like(own) for _ in range(self._member.size)]
        self._inner.allgather([rows], [own]).wait()
        return [bytes(row[1 : 1 + row[0]]) for row in map(torch.Tensor.tolist, rows)]


def _is_mean_of_integers(tensors: Any, options: Any) -> bool:
    if not isinstance(options, dist.AllreduceOptions) or not isinstance(tensors, list):
        return False
    operation: Any = options.reduceOp
    return bool(operation == dist.ReduceOp.AVG) and all(
        tensor.is_cpu and tensor.dtype in _INTEGERS and not tensor.is_sparse for tensor in tensors
    )


def _collective(name: str) -> Callable[..., Any]:
    def method(self: CollectiveGroup, *arguments: Any, **keywords: Any) -> Any:
        return self._run_collective(name, arguments, keywords)

    method.__name__ = name
    return method


def _hook_setter(name: str) -> Callable[..., Any]:
    def method(self: CollectiveGroup, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self._inner, name)(*arguments, **keywords)

    method.__name__ = name
    return method


# The collectives are found by their signatures, so that none of a later PyTorch is missed. The
# hooks go to the group that runs the collectives.
for _name in vars(dist.ProcessGroup).keys() - vars(CollectiveGroup) - vars(HasCoalescing).keys():
    if re.search(r"-> \S*Work\b", getattr(dist.ProcessGroup, _name).__doc__ or ""):
        setattr(CollectiveGroup, _name, _collective(_name))
    elif re.fullmatch(r"(un)?register_\w+_hook", _name):
        setattr(CollectiveGroup, _name, _hook_setter(_name))
