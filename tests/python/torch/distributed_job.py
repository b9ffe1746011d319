"""What the checks of distributed_ranks.py share: their table, the job's groups, and inputs."""

from datetime import timedelta

import torch

CHECKS = {}
GROUPS = {}
TIMEOUT = timedelta(seconds=60)


def check(function):
    CHECKS[function.__name__] = function


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def every_route():
    """Groups whose messages take shared memory, TCP, and Gloo."""
    return GROUPS["local"], None, GROUPS["Gloo"]
