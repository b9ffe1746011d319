"""The step of joiner and loss on the outputs of a real TDT model."""

import math
import sys
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import linear

import transduct.torch
from transduct._cli.bench.joint_contenders import JointInputs
from transduct._cli.bench.measure import Contender, Host
from transduct._cli.bench.parakeet import EncodedBatch
from transduct._cli.bench.tdt_reference import tdt_backward
from transduct._cli.bench.torch_contenders import Gpu
from transduct._cli.bench.workloads import Workload

_UNFUSED_BUFFERS = 3  # Of the size of the padded activations and logits, roughly.


class RecordedInputs(JointInputs):
    """A batch that Parakeet has encoded."""

    timed_product_cells = 2**14  # A whole product would take seconds.

    def __init__(self, name: str, batch: EncodedBatch, dtype: str, device: str) -> None:
        frames, labels = batch["logit_lengths"], batch["target_lengths"]
        shapes = tuple(zip(frames.tolist(), labels.tolist(), strict=True))
        floats = batch["encoder_out"], batch["predictor_out"], batch["weight"], batch["bias"]
        self.workload = Workload(name, shapes, len(batch["weight"]))
        self.floats = [x.to(device, getattr(torch, dtype)) for x in floats]
        self.integers = [x.to(device) for x in (batch["targets"], frames, labels)]
        self.blank = batch["blank"]
        self.options = {"activation": "relu", "durations": batch["durations"]}

    def checked_utterance(self) -> int:
        """The smallest, since float64 is slow over a large vocabulary."""
        cells = [frames * (labels + 1) for frames, labels in self.workload.shapes]
        return cells.index(min(cells))

    def peers(self) -> list[Contender]:
        """PyTorch's joiner and our loss, if memory allows. The pruned loss has no durations."""
        name, weight = "joiner + transduct", self.floats[2]
        *cells, symbols = self.workload.padded_shape
        values = math.prod(cells) * (symbols + weight.shape[1])
        needed = _UNFUSED_BUFFERS * values * weight.element_size()
        if needed > (Host() if weight.is_cpu else Gpu()).capacity():
            message = f"transduct: {name} is left out: it needs about {needed / 1e9:.0f} GB"
            print(message, file=sys.stderr)
            return []

        def costs(encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            logits = linear((encoded[:, :, None] + predicted[:, None]).relu_(), weight, bias)
            return transduct.torch.tdt_loss(
                logits,
                *self.integers,
                blank=self.blank,
                durations=self.options["durations"],
                reduction="none",
                inplace=True,
            )

        return [self.autograd(name, costs)]

    def in_float64(self, utterances: Iterable[int]) -> tuple[list[float], list[Tensor]]:
        leaves = [x.detach().cpu().double().requires_grad_() for x in self.floats]
        encoded, predicted, weight, bias = leaves
        costs = []
        for b in utterances:
            frames, labels = self.workload.shapes[b]
            floats = encoded[b, :frames], predicted[b, : labels + 1], weight, bias
            targets = self.integers[0][b, :labels].cpu()
            costs.append(tdt_backward(*floats, targets, self.blank, self.options["durations"]))
        return costs, [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
