"""Makes the Gloo and NCCL backends that our process group uses inside."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from transduct._torch_internals import set_timeout, split_color


@dataclass(frozen=True)
class Membership:
    """What a rank is told when a group is made."""

    store: Any
    rank: int
    size: int
    timeout: timedelta
    name: str
    global_ranks: list[int]  # This is empty for the default group.
    device: torch.device | None = None  # The `device_id` of `init_process_group`.
    split_from: Any = None  # The parent's NCCL backend, if this group's is split from it.

    def store_under(self, prefix: str) -> Any:
        """A view of the group's store that puts `prefix` before each key."""
        return dist.PrefixStore(prefix, self.store)  # type: ignore[attr-defined]

    def subset(self, ranks: list[int], name: str, prefix: str) -> "Membership":
        """This rank's membership of a group of `ranks`, which meets under `prefix` in the store."""
        return replace(
            self,
            store=self.store_under(prefix),
            rank=ranks.index(self.rank),
            size=len(ranks),
            name=name,
            global_ranks=[(self.global_ranks or range(self.size))[rank] for rank in ranks],
            device=None,
            split_from=None,
        )


def has_nccl() -> bool:
    """Whether CUDA tensors go to NCCL."""
    return torch.cuda.is_available() and dist.is_nccl_available()


def make_gloo(member: Membership, prefix: str) -> Any:
    """A Gloo backend, connected to every rank."""
    store = member.store_under(prefix)
    gloo: Any = dist.ProcessGroupGloo(store, member.rank, member.size, member.timeout)
    gloo.options.global_ranks_in_group = member.global_ranks
    gloo.options.group_name = member.name
    return gloo


def make_nccl(member: Membership, options: Any = None) -> Any:
    """An NCCL backend. Unless the group has a device, it connects on first use."""
    options = options or dist.ProcessGroupNCCL.Options()
    set_timeout(options, member.timeout)
    options.global_ranks_in_group = member.global_ranks
    options.group_name = member.name
    store = member.store_under("nccl")
    arguments: list[Any] = [store, member.rank, member.size, options]
    if dist.ProcessGroupNCCL is not getattr(dist, "ProcessGroupNCCL2", None):
        options.split_from = member.split_from
        if member.split_from is not None:
            options.split_color = split_color(member.global_ranks)
    elif member.split_from is not None:
        return member.split_from.split(store, member.global_ranks, options)
    elif member.device is not None and member.device.type == "cuda":
        arguments.append(member.device)
    else:
        # Otherwise NCCL would connect now, and every rank would need a GPU of its own.
        options.lazy_init = True
    return dist.ProcessGroupNCCL(*arguments)


def make_one_way_nccl(member: Membership, sender: int, receiver: int) -> Any:
    """An NCCL backend of these two ranks alone."""
    way = f"{sender}>{receiver}"
    return make_nccl(member.subset([sender, receiver], f"{member.name}:{way}", way))
