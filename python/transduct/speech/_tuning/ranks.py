"""The processes that torchrun or accelerate started for one run, or else this process alone."""

import atexit
import contextlib
import os
import random
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import accelerate
import numpy as np
import torch
import transformers
from tqdm import tqdm

from transduct.speech._notices import warn

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


@contextlib.contextmanager
def keeping_global_state() -> Iterator[None]:
    """Trainer and accelerate set seeds, the level of the log, threads and the environment."""
    logs = transformers.utils.logging
    environment, threads, verbosity = (
        dict(os.environ),
        torch.get_num_threads(),
        logs.get_verbosity(),
    )
    python_state, numpy_state = random.getstate(), np.random.get_state()
    had_bars = logs.is_progress_bar_enabled()
    try:
        logs.disable_progress_bar()
        with torch.random.fork_rng(range(torch.accelerator.device_count())):
            yield
    finally:
        if had_bars:
            logs.enable_progress_bar()
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        torch.set_num_threads(threads)
        logs.set_verbosity(verbosity)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class Ranks:
    """Only the first rank speaks. Make this inside `keeping_global_state`."""

    def __init__(self, device: torch.device, log: Callable[[str], object] | None) -> None:
        if "LOCAL_RANK" not in os.environ:  # Under a launcher, each rank takes its own card.
            os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
        had_group = torch.distributed.is_initialized()
        arguments = transformers.TrainingArguments(use_cpu=device.type == "cpu")
        self.device: torch.device = arguments.device
        self.count: int = arguments.world_size
        self.index: int = arguments.process_index
        self.is_first = self.index == 0
        self._state, self._log = arguments.distributed_state, log
        if torch.distributed.is_initialized() and not had_group:
            atexit.register(_leave_group)

    def wait(self) -> None:
        """Returns when every rank has called this."""
        self._state.wait_for_everyone()

    def gather(self, items: list[Item]) -> list[Item]:
        """The items of all ranks, in the order of the ranks."""
        return list(accelerate.utils.gather_object(items))

    def share(
        self,
        title: str,
        work: Callable[[Sequence[Item]], list[Outcome]],
        items: Sequence[Item],
        group_size: int,
    ) -> list[Outcome]:
        """`work` gives an outcome for each item of a group. Every rank gets all, in order.

        The groups do not depend on the number of ranks, and a rank waits for one at the most.
        """
        outcomes: list[Outcome] = []
        with self.progress(title, len(items)) as bar:
            while len(outcomes) < len(items):
                start = len(outcomes) + self.index * group_size
                group = items[start : start + group_size]
                outcomes += self.gather(work(group) if group else [])
                bar.update(len(outcomes) - bar.n)
        return outcomes

    def progress(self, title: str, total: int, done: int = 0) -> tqdm:
        """A bar, which shows only on a terminal."""
        hidden = None if self.is_first else True
        return tqdm(desc=title, total=total, initial=done, leave=False, disable=hidden)

    def say(self, message: str) -> None:
        if self.is_first and self._log is not None:
            with tqdm.external_write_mode():
                self._log(message)

    def warn(self, message: str) -> None:
        if self.is_first:
            with tqdm.external_write_mode():
                warn(None, message)


def _leave_group() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
