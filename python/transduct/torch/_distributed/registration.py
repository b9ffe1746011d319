"""Registers the "transduct" backend of torch.distributed."""

from typing import Any

import torch.distributed as dist

from transduct._torch_internals import split_source


def _create(options: Any, nccl_options: Any) -> Any:
    """Make our process group. PyTorch calls this for each group that has our backend."""
    # Imported here, because a PyTorch without torch.distributed has no classes to derive from.
    from transduct.torch._distributed.inner_backends import Membership
    from transduct.torch._distributed.process_group import ProcessGroup
    from transduct.torch._distributed.work import refuse

    if getattr(options, "enable_reconfigure", False):
        refuse("enable_reconfigure")
    # PyTorch first makes a plain group, binds `device_id` to it, and then replaces it by ours.
    # Since PyTorch 2.16 the options name that plain group.
    replaced = getattr(options, "process_group", None)
    member = Membership(
        store=options.store,
        rank=options.group_rank,
        size=options.group_size,
        timeout=options.timeout,
        name=options.group_id,
        global_ranks=options.global_ranks_in_group,
        device=None if replaced is None else replaced.bound_device_id,
        split_from=split_source(options),
    )
    return ProcessGroup(member, nccl_options)


if dist.is_available():
    dist.Backend.register_backend("transduct", _create, extended_api=True, devices=["cpu", "cuda"])
