"""Registers the "transduct" backend of torch.distributed."""

import inspect
from typing import Any

import torch.distributed as dist


def _create(options: Any, nccl_options: Any) -> Any:
    # Imported here, because a PyTorch without torch.distributed has no classes to derive from.
    from transduct.torch._inner_group import Membership, has_nccl
    from transduct.torch._process_group import ProcessGroup

    member = Membership(
        store=options.store,
        rank=options.group_rank,
        size=options.group_size,
        timeout=options.timeout,
        name=options.group_id,
        global_ranks=options.global_ranks_in_group,
    )
    # PyTorch tells a backend neither the `device_id` nor the NCCL group to split. It binds the
    # device to a group that ours then replaces, so they are read from the function that calls us.
    frame: Any = inspect.currentframe()
    device, parent = (frame.f_back.f_locals.get(name) for name in ("device_id", "split_from"))
    del frame
    if parent is not None and has_nccl():  # The ranks outside the group take part in the split.
        nccl_options = nccl_options or dist.ProcessGroupNCCL.Options()
        nccl_options.split_from = parent
        nccl_options.split_color = dist.distributed_c10d._process_group_color(member.global_ranks)
    group = ProcessGroup(member, nccl_options)
    if device is not None:
        group.bound_device_id = device
    return group


if dist.is_available():
    dist.Backend.register_backend("transduct", _create, extended_api=True, devices=["cpu", "cuda"])
