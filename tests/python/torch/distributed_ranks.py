"""One rank of test_distributed.py. In the default group, rank 2 claims a host of its own.

So it does in `GROUPS["Gloo"]`, where it chooses a transport for Gloo. In `pair`, which
has ranks 0 and 1, and in `GROUPS["local"]`, which has all three, the ranks share a host.
The modules of checks add theirs to `CHECKS` when they are imported.
"""

import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import collective_checks  # noqa: F401
import message_checks  # noqa: F401
import nccl_stand_ins  # noqa: F401
import transduct.torch  # noqa: F401
from distributed_job import CHECKS, GROUPS, TIMEOUT


def main(rank, store):
    os.environ["TRANSDUCT_HOST_ID"] = str(rank // 2)
    os.environ["UCX_NET_DEVICES"] = "absent:1"  # A site's setting for MPI must do no harm.
    dist.init_process_group("transduct", f"file://{store}", TIMEOUT, 3, rank)
    with mock.patch.dict(os.environ, {"GLOO_DEVICE_TRANSPORT": "TCP"} if rank == 2 else {}):
        GROUPS["Gloo"] = dist.new_group(timeout=TIMEOUT)
    os.environ["TRANSDUCT_HOST_ID"] = "shared"
    pair, GROUPS["local"] = dist.new_group([0, 1], TIMEOUT), dist.new_group(timeout=TIMEOUT)
    for name, function in CHECKS.items():
        function(rank, pair)
        dist.barrier()
        print("passed", name, flush=True)
    if rank == 1:
        with pytest.raises(RuntimeError, match=r"rank 0 .*has closed"):
            dist.recv(torch.zeros(1), 0, pair)
        with pytest.raises(RuntimeError, match=r"rank 0 .*has closed"):
            dist.recv(torch.zeros(1), group=pair)
        with pytest.raises(RuntimeError, match=r"rank 0 .*has closed"):
            dist.barrier(pair)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
