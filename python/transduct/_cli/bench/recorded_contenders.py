"""The step of joiner and loss on the outputs of a real TDT model."""

import math
import sys

import torch
from torch import Tensor
from torch.nn.functional import linear

import transduct.torch
from transduct._cli.bench.devices import meter_of
from transduct._cli.bench.joint_contenders import JointInputs
from transduct._cli.bench.measure import Contender
from transduct._cli.bench.parakeet import EncodedBatch
from transduct._cli.bench.tdt_reference import tdt_backward
from transduct._cli.bench.workloads import Workload

_UNFUSED_BUFFERS = 3  # The unfused step holds about this many copies of activations and logits.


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
        """The smallest utterance, since float64 is slow over a large vocabulary."""
        cells = [frames * (labels + 1) for frames, labels in self.workload.shapes]
        return cells.index(min(cells))

    def peers(self) -> list[Contender]:
        """Return only our unfused step, since other libraries' losses have no durations."""
        return self.dense()

    def dense(self) -> list[Contender]:
        """PyTorch's joiner and our loss, if memory allows."""
        name, weight = "joiner + transduct", self.floats[2]
        *cells, symbols = self.workload.padded_shape
        values = math.prod(cells) * (symbols + weight.shape[1])
        needed = _UNFUSED_BUFFERS * values * weight.element_size()
        if needed > meter_of(weight.device).capacity():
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

    def reference_backward(
        self, encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor, labels: Tensor
    ) -> float:
        durations = self.options["durations"]
        floats = encoded.cpu(), predicted.cpu(), weight.cpu(), bias.cpu()
        return tdt_backward(*floats, labels, self.blank, durations)
