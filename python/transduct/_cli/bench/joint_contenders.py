"""The timed ways to do a whole step of joiner and loss, forward plus backward, fused or not."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, pad

import transduct.k2
import transduct.torch
from transduct._arrays.route import uses_torch_operators
from transduct._arrays.torch_tensors import Torch
from transduct._cli.bench.measure import Contender
from transduct._cli.bench.reference import reference_loss
from transduct._cli.bench.torch_contenders import import_peer
from transduct._cli.bench.workloads import BLANK, Workload
from transduct._loss.joint import INPUT_NAMES, INTEGER_NAMES, JointRun
from transduct._loss.keywords import check_options
from transduct._loss.tiled.joint import TiledJoint
from transduct.k2._precision import double

PRUNED_RANGE = 5  # The label positions kept for each frame, as in icefall's recipes.
_PATH_BOOST = 12  # Scales the output weights that are added to the encoder to favour one path.
_BOOSTED_SYMBOLS = 1024  # A larger vocabulary than this needs a larger boost.
_MASKED = -1e30  # A logit that adds nothing to a sum. Infinity could give autograd NaN.
_PRODUCT_ROWS = 4096  # The yardstick's cells go through in parts, so that it pays no page faults.


def _draw(workload: Workload, hidden: int, peaked: bool) -> list[Tensor]:
    """Random encoder and predictor outputs, weight and bias.

    Flat inputs are like an untrained model's. `peaked` ones favour one path, as a trained model's
    do.
    """
    generator = torch.Generator().manual_seed(0)
    batch, frames, columns, symbols = workload.padded_shape
    weight = torch.randn(symbols, hidden, generator=generator) / hidden**0.5
    encoded, predicted = (
        torch.randn(batch, rows, hidden, generator=generator) / (8 if peaked else 2)
        for rows in (frames, columns)
    )
    if peaked:
        # The path must outweigh more rivals in a large vocabulary, and ReLU drops half of a boost.
        boost = _PATH_BOOST + 1.5 * max(math.log(symbols / _BOOSTED_SYMBOLS), 0)
        boost *= 2 if workload.activation == "relu" else 1
        encoded += boost * weight[BLANK]
        for b, (length, count) in enumerate(workload.shapes):
            # The favoured path emits its labels at evenly spaced frames, and blanks elsewhere.
            times = ((torch.arange(count) + 0.5) * length / max(count, 1)).long()
            labels = torch.from_numpy(workload.integers[0][b, :count])
            encoded[b].index_add_(0, times, boost * weight[labels])
    return [encoded, predicted, weight, torch.zeros(symbols)]


class JointInputs:
    """A workload's inputs of the joiner, and the contenders that run on them.

    `floats` are the `[B, T, H]` and `[B, U+1, H]` outputs of the encoder and the predictor, the
    `[V, H]` weight and the `[V]` bias. `integers` are the targets and the two lengths.
    """

    # If set, the CPU's yardstick times only this many cells, and is scaled up.
    timed_product_cells: int | None = None

    def __init__(
        self, workload: Workload, hidden: int, peaked: bool, dtype: str, device: str
    ) -> None:
        self.workload = workload
        self.floats = [x.to(device, getattr(torch, dtype)) for x in _draw(workload, hidden, peaked)]
        self.integers = [torch.from_numpy(array).to(device) for array in workload.integers]
        self.blank = BLANK
        self.options: dict[str, Any] = {"activation": workload.activation}  # For the fused loss.

    def activate_(self, sums: Tensor) -> Tensor:
        """The joiner's activation, in place."""
        return sums.relu_() if self.options["activation"] == "relu" else sums.tanh_()

    def checked_utterance(self) -> int:
        """The utterance that is compared with float64: the largest."""
        cells = [frames * (labels + 1) for frames, labels in self.workload.shapes]
        return cells.index(max(cells))

    def autograd(self, name: str, loss: Callable[..., Tensor]) -> Contender:
        """`loss` takes the four float inputs. The step returns its costs and their gradients."""

        def step() -> tuple[Tensor, tuple[Tensor, ...]]:
            leaves = [x.detach().requires_grad_() for x in self.floats]
            costs = loss(*leaves)
            return costs, torch.autograd.grad(costs.sum(), leaves)

        return Contender(name, step)

    def _fused_costs(self, *floats: Any, **options: Any) -> Tensor:
        arguments: Any = (*floats, *self.integers)
        options = {"blank": self.blank, "reduction": "none", **self.options, **options}
        return transduct.torch.joint_rnnt_loss(*arguments, **options)

    def fused(self, name: str = "transduct, fused", **options: Any) -> Contender:
        """`transduct.torch.joint_rnnt_loss`."""
        return self.autograd(name, partial(self._fused_costs, **options))

    def shares(self) -> dict[str, float]:
        """The shares of the cells that get a whole softmax (`exact`), and a gradient (`kept`)."""
        inputs = dict(zip(INPUT_NAMES, self.floats, strict=True))
        integers: dict[str, Any] = dict(zip(INTEGER_NAMES, [*self.integers, None], strict=True))
        options, cells = check_options(self.blank, **self.options), max(self.workload.cells, 1)
        if uses_torch_operators(self.floats[0]):
            tiled = TiledJoint(options, inputs, integers, seed=0)
            tiled.forward(inputs, for_backward=True)
            found = tiled.lattice.statistics()
        else:
            arrays = Torch(self.floats[0])
            found = JointRun(arrays, inputs, arrays.integer_views(**integers), options).statistics()
        return {"exact": found.exact_cells / cells, "kept": found.backward_cells / cells}

    def unfused(self, name: str, loss: Callable[..., Tensor]) -> Contender:
        """PyTorch's joiner on the padded batch, and a loss with torchaudio's arguments."""

        def costs(encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            logits = linear(self.activate_(encoded[:, :, None] + predicted[:, None]), weight, bias)
            return loss(logits, *self.integers, blank=BLANK, reduction="none")

        return self.autograd(name, costs)

    def pruned(self, name: str, k2: Any) -> Contender:
        """icefall's step with its loss scales, by `k2`: fast_rnnt or `transduct.k2`.

        The output layer also stands in for icefall's two projections for the simple loss.
        """
        targets, frames, labels = (x.long() for x in self.integers)
        boundary = torch.stack([0 * labels, 0 * frames, labels, frames], 1)
        options = {"termination_symbol": BLANK, "boundary": boundary, "reduction": "none"}

        def costs(encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            am, lm = (linear(x, weight).float() for x in (encoded, predicted))
            simple, arcs = k2.rnnt_loss_smoothed(
                lm, am, targets, lm_only_scale=0.25, am_only_scale=0.0, return_grad=True, **options
            )
            ranges = k2.get_rnnt_prune_ranges(*arcs, boundary, PRUNED_RANGE)
            hidden = self.activate_(torch.add(*k2.do_rnnt_pruning(encoded, predicted, ranges)))
            logits = linear(hidden, weight, bias).float()
            total: Tensor = simple / 2 + k2.rnnt_loss_pruned(logits, targets, ranges, **options)
            return total

        return self.autograd(name, costs)

    def products(self) -> list[Contender]:
        """The yardstick: the output layer's matrix product over all cells, by each library."""
        weight = self.floats[2]
        count = _PRODUCT_ROWS * (1 if weight.is_cpu else 16)
        cells = self.workload.cells
        timed = min(cells, self.timed_product_cells or cells) if weight.is_cpu else cells
        whole, rest = divmod(timed, count)
        rows = torch.randn(count, weight.shape[1]).to(weight)
        parts, out = [rows] * whole + [rows[:rest]] * (rest > 0), rows @ weight.T

        def by_mm() -> Tensor:
            for part in parts:
                torch.mm(part, weight.T, out=out[: len(part)])
            return out

        found = [Contender("product (torch.mm)", by_mm, scale=cells / timed)]
        if weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            # oneDNN's copies of the parts, by length. Only the last part may be shorter.
            opaque = {len(part): part.to_mkldnn() for part in parts[:1] + parts[-1:]}
            opaque_weight = weight.to_mkldnn()

            def by_onednn() -> None:
                for part in parts:
                    linear(opaque[len(part)], opaque_weight)

            found.append(Contender("product (oneDNN)", by_onednn, scale=cells / timed))
        return found

    def dense(self) -> list[Contender]:
        """PyTorch's joiner and our loss."""
        return [
            self.unfused("joiner + transduct", partial(transduct.torch.rnnt_loss, inplace=True))
        ]

    def peers(self) -> list[Contender]:
        """The exact steps and then the pruned ones, as far as their libraries are installed."""
        found = self.dense()
        has_peers = self.floats[0].is_cpu or self.floats[0].is_cuda  # Peers run only on these.
        audio = import_peer("torchaudio.functional") if has_peers else None
        if audio and math.prod(self.workload.padded_shape) < 2**31:  # Its indices are 32-bit.
            takes = self.floats[0].dtype in (torch.float32, torch.float16)  # torchaudio's dtypes.
            found.append(
                self.unfused(
                    "joiner + torchaudio",
                    lambda x, *rest, **named: audio.rnnt_loss(
                        x if takes else x.float(), *rest, **named
                    ),
                )
            )
        found.append(self.pruned("pruned, transduct.k2", transduct.k2))
        fast = import_peer("fast_rnnt") if has_peers else None
        if fast:
            found.append(self.pruned("pruned, fast_rnnt", fast))
        return found

    def reference_backward(
        self, encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor, labels: Tensor
    ) -> float:
        """Return one utterance's cost, and run its backward pass.

        The gradients flow back through `encoded`, `predicted`, `weight` and `bias`.
        """
        logits = linear(self.activate_(encoded[:, None] + predicted), weight, bias)
        # Three logits of a cell go to the host: blank's, the label's, and one for all the others.
        # The last column has no label, so any symbol but blank stands in there.
        symbols = pad(labels.long(), (0, 1), value=(self.blank + 1) % len(weight))
        arcs = torch.stack([torch.full_like(symbols, self.blank), symbols], 1)
        arcs = arcs.to(logits.device).expand(len(encoded), -1, -1)
        others = logits.scatter(2, arcs, _MASKED).logsumexp(2, keepdim=True)
        reduced = torch.cat([logits.gather(2, arcs), others], 2).cpu()
        # In that vocabulary of three, blank is 0 and every label is 1.
        cost, gradient = reference_loss(reduced.detach().numpy(), np.ones(len(labels), int), 0)
        reduced.backward(torch.from_numpy(gradient))
        return cost

    def in_float64(self, utterances: Iterable[int]) -> tuple[list[float], list[Tensor]]:
        """Some utterances' costs and the four gradients of their sum, which end on the CPU."""
        leaves = [double(x.detach()).requires_grad_() for x in self.floats]
        encoded, predicted, weight, bias = leaves
        costs = []
        for b in utterances:
            frames, labels = self.workload.shapes[b]
            floats = encoded[b, :frames], predicted[b, : labels + 1], weight, bias
            costs.append(self.reference_backward(*floats, self.integers[0][b, :labels].cpu()))
        return costs, [(torch.zeros_like(x) if x.grad is None else x.grad).cpu() for x in leaves]


def relative_error(given: Tensor, wanted: Tensor) -> float:
    """The Euclidean norm of the difference, over that of `wanted`."""
    return float((given.cpu() - wanted).norm() / wanted.norm().clamp(min=1e-300))


def checker(inputs: JointInputs, whole: bool = False) -> Callable[[Any], tuple[float, float]]:
    """Makes a contender's `errors` function.

    It compares one utterance with float64 or, with `whole`, the batch and the output layer's
    gradients.
    """
    chosen = list(range(len(inputs.workload.shapes))) if whole else [inputs.checked_utterance()]
    wanted_costs, wanted = inputs.in_float64(chosen)

    def errors(output: tuple[Tensor, tuple[Tensor, ...]]) -> tuple[float, float]:
        costs, gradients = output
        found = [relative_error(gradients[k][b], wanted[k][b]) for k in (0, 1) for b in chosen]
        if whole:
            found += map(relative_error, gradients[2:], wanted[2:])
        ratios = costs.detach().cpu().double().numpy()[chosen] / wanted_costs
        return float(np.abs(ratios - 1).max()), float(np.max(found))

    return errors


def contenders(inputs: JointInputs, peers: bool) -> list[Contender]:
    """The yardsticks, the fused step, and with `peers` the other steps.

    Errors are measured on one utterance, and not for the pruned steps.
    """
    errors = checker(inputs)
    steps = [inputs.fused(), *(inputs.peers() if peers else [])]
    for step in steps:
        step.errors = None if step.name.startswith("pruned") else errors
    return [*inputs.products(), *steps]
