"""Forward plus backward through autograd, for us and for each peer that is installed."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

import transduct.torch
from transduct._cli.bench.batch import Answer, pad
from transduct._cli.bench.measure import Contender
from transduct._cli.bench.numpy_contenders import warm_copy
from transduct._cli.bench.workloads import BLANK, Workload


def captured(name: str, eager: Contender) -> Contender:
    """A contender that replays `eager` from a CUDA graph.

    The step of `eager` must return costs and a tuple of gradients.
    """
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        eager.step()
    with torch.cuda.graph(graph, stream=stream):
        costs, gradients = eager.step()

    def replay() -> tuple[Tensor, tuple[Tensor, ...]]:
        graph.replay()
        return costs, gradients

    def forget_outputs() -> None:
        """Keeps a replay that writes nothing from passing with an earlier one's results."""
        for output in (costs, *gradients):
            output.detach().fill_(torch.nan)

    return Contender(name, replay, forget_outputs)


def import_peer(module: str) -> Any:
    """Imports a peer library, or returns None. One that is installed but broken gets a message."""
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        return None
    try:
        return importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        print(f"transduct: {module} is left out: {error}", file=sys.stderr)
        return None


class Inputs:
    """A workload as tensors, and its contenders. Their errors are measured only with `check`."""

    def __init__(self, workload: Workload, dtype: str, device: str, check: bool = True) -> None:
        self.workload = workload
        self.packed = torch.from_numpy(workload.logits()).to(device, getattr(torch, dtype))
        self.integers = [torch.from_numpy(array).to(device) for array in workload.integers]
        self._errors = Answer(workload, self.packed).errors if check else None

    @cached_property
    def padded(self) -> Tensor:
        """The same logits, padded with zeros."""
        return pad(self.workload, self.packed, self.packed.new_zeros(self.workload.padded_shape))  # type: ignore[no-any-return]

    @cached_property
    def scratch(self) -> Tensor:
        """A buffer as large as the packed logits, whose pages are already in memory."""
        return self.packed.clone()

    def autograd(
        self, name: str, loss: Callable[..., Tensor], logits: Tensor, overwrites: bool = False
    ) -> Contender:
        """`loss` takes the logits and integers, and returns the costs or their sum.

        A loss that `overwrites` its logits gets a copy, which is restored before each step.
        """
        given = logits
        if overwrites:
            given = self.scratch if logits is self.packed else logits.clone()

        def step() -> tuple[Tensor, Tensor]:
            leaf = given.detach().requires_grad_()
            costs = loss(leaf, *self.integers)
            return costs, torch.autograd.grad(costs.sum(), leaf)[0]

        def restore_logits() -> None:
            if overwrites:
                given.copy_(logits)

        return Contender(name, step, restore_logits, self._errors)

    def ours(self, name: str, logits: Tensor, inplace: bool = False) -> Contender:
        """`transduct.torch.rnnt_loss`."""
        loss = partial(transduct.torch.rnnt_loss, blank=BLANK, reduction="none", inplace=inplace)
        return self.autograd(name, loss, logits, inplace)

    def copies(self) -> list[Contender]:
        """Warm copies of the packed logits."""
        source, target = self.packed, self.scratch
        found = [Contender("copy (torch)", lambda: target.copy_(source))]
        if source.is_cpu:
            found.append(warm_copy(*(x.view(torch.uint8).numpy() for x in (source, target))))
        return found

    def log_softmax(self) -> Contender:
        """`log_softmax` and its backward: the least that a loss on log-probabilities costs."""

        def step() -> object:
            leaf = self.packed.detach().requires_grad_()
            return torch.autograd.grad(leaf.log_softmax(-1), leaf, self.packed)

        return Contender("torch.log_softmax alone", step)

    def peers(self) -> list[Contender]:
        """The other libraries' losses that are installed and take this dtype."""
        found: list[Contender] = []
        if not (self.packed.is_cpu or self.packed.is_cuda):  # Peers run only on these.
            return found
        options = {"blank": BLANK, "reduction": "none"}
        dtype = self.packed.dtype
        takes_dtype = dtype in (torch.float32, torch.float16)
        audio = import_peer("torchaudio.functional") if takes_dtype else None
        if audio:
            loss = partial(audio.rnnt_loss, **options)
            found.append(self.autograd("torchaudio (padded)", loss, self.padded))
        optimized = import_peer("optimized_transducer") if dtype == torch.float32 else None
        if optimized:
            loss = partial(
                optimized.transducer_loss, blank=BLANK, from_log_softmax=False, reduction="sum"
            )
            found.append(self.autograd("optimized_transducer", loss, self.packed, overwrites=True))
        return found


def contenders(
    workload: Workload, dtype: str, padded: bool, device: str, peers: bool
) -> list[Contender]:
    """Copies of the logits, our loss out of place and in place, and if asked other libraries'."""
    inputs = Inputs(workload, dtype, device)
    logits = inputs.padded if padded else inputs.packed
    return [
        *inputs.copies(),
        inputs.ours("transduct", logits),
        inputs.ours("transduct, in place", logits, inplace=True),
        *([inputs.log_softmax(), *inputs.peers()] if peers else []),
    ]
