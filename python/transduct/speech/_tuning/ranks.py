"""The processes that torchrun or accelerate started for one run, or else this process alone."""

import atexit
import contextlib
import os
import random
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

import accelerate
import numpy as np
import torch
import transformers
from tqdm import tqdm

from transduct.speech._notices import warn

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def _restore(mapping: MutableMapping[str, Any], content: Mapping[str, Any]) -> None:
    for name in mapping.keys() - content.keys():
        del mapping[name]
    mapping.update(content)


@contextlib.contextmanager
def keeping_global_state() -> Iterator[None]:
    """Undoes what Trainer and accelerate do to seeds, logging, threads and the environment.

    The two also reset accelerate's singletons, which would break an `Accelerator` of the caller's.
    Only the private `_shared_state` can restore the singletons.
    """
    logs, states = transformers.utils.logging, accelerate.state
    singletons = states.PartialState, states.AcceleratorState, states.GradientState
    cards = torch.accelerator.current_accelerator(check_available=True)
    count, kind = (torch.accelerator.device_count(), cards.type) if cards else (0, "cuda")
    with contextlib.ExitStack() as stack:
        for mapping in (os.environ, *(x._shared_state for x in singletons)):
            stack.callback(_restore, mapping, dict(mapping))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(logs.set_verbosity, logs.get_verbosity())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(range(count), device_type=kind))
        stack.enter_context(torch.enable_grad())
        if logs.is_progress_bar_enabled():
            stack.callback(logs.enable_progress_bar)
            logs.disable_progress_bar()
        yield


class Ranks:
    """This process among the ranks. Construct it inside `keeping_global_state`.

    Only the first rank logs and warns.
    """

    def __init__(self, device: torch.device, log: Callable[[str], object] | None) -> None:
        if "LOCAL_RANK" not in os.environ:  # Under a launcher, each rank takes its own card.
            os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
        # A launcher's own setting would round the joint in training, unlike the saved model's.
        os.environ["ACCELERATE_MIXED_PRECISION"] = "no"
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

    def map(
        self,
        title: str,
        work: Callable[[Sequence[Item]], list[Outcome]],
        items: Sequence[Item],
        group_size: int,
    ) -> list[Outcome]:
        """Divides the items among the ranks, and returns every item's outcome to all, in order.

        `work` takes a group of items, and returns an outcome for each. The groups do not depend on
        the number of ranks. The ranks meet after each group, so that no wait lasts long enough to
        time out.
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
