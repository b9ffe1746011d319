"""Keeps old pickles loadable, by registering the former names of modules in `sys.modules`.

A pickle refers to a class or a function by its module and its name. Pickles from the first release
may refer to the allocator's statistics, or to a loss function that a model holds. That release
could not pickle streams, allocators or communicators, so their modules need no former name.
"""

import sys
from collections.abc import Callable
from types import ModuleType

from transduct._loss.joint import joint_rnnt_loss
from transduct._loss.rnnt import rnnt_loss
from transduct._memory.statistics import AllocatorRecord, AllocatorStats, StreamStats


def keep_former_module(former_module: str, *members: Callable[..., object]) -> None:
    """Let pickles find the members under their module's former name."""
    module = ModuleType(former_module)
    for member in members:
        setattr(module, member.__name__, member)
    sys.modules[former_module] = module


keep_former_module("transduct._allocator_stats", AllocatorRecord, AllocatorStats, StreamStats)
keep_former_module("transduct._joint", joint_rnnt_loss)
keep_former_module("transduct._rnnt", rnnt_loss)
