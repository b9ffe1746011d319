"""The replacement for torchaudio's `rnnt_loss` and `RNNTLoss`."""

import torch
from torch import Tensor

from transduct._loss.options import TOPOLOGIES, Options, check_options
from transduct._runtime.arguments import choice, integer, real
from transduct.torch._library import check_tensors
from transduct.torch._reduction import check_reduction, reduce
from transduct.torch._rnnt_ops import Lattices


def lattices_of(
    logits: Tensor,
    integers: tuple[Tensor, Tensor, Tensor],
    windows: Tensor | None,
    options: Options,
    inplace: bool = False,
) -> Lattices:
    """Sum the lattices of a caller's tensors."""
    names = ("logits", "targets", "logit_lengths", "target_lengths")
    check_tensors(dict(zip(names, (logits, *integers), strict=True)), {"windows": windows})
    return Lattices(logits, integers, options, windows=windows, inplace=inplace)


def loss_of_logits(
    logits: Tensor,
    integers: tuple[Tensor, Tensor, Tensor],
    windows: Tensor | None,
    options: Options,
    reduction: str | None,
    inplace: bool,
) -> Tensor:
    """The reduced loss of any member of the family."""
    check_reduction(reduction)
    costs = lattices_of(logits, integers, windows, options, inplace).costs
    return reduce(costs, integers[2], reduction)


def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    clamp: float = -1,
    reduction: str | None = "mean",
    fused_log_softmax: bool = True,
    *,
    inplace: bool = False,
    zero_infinity: bool = False,
    validate: bool = True,
    allow_blank_label: bool = False,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    topology: str = "regular",
    windows: Tensor | None = None,
    hat: bool = False,
) -> Tensor:
    """The transducer (RNN-T) loss, differentiable with respect to `logits`.

    Forward keeps the logits and a few numbers a cell. Backward writes the gradient once, already
    scaled, in the logits' dtype.

    Args:
        logits: Padded `[B, T, U+1, V]` or packed `[sum of T_b * (U_b+1), V]`, with any strides,
            in float32, float16, bfloat16 or float64. Padding is never read.
        targets: `[B, U]` labels. This and the lengths are int32 or int64, on the host or on the
            logits' device.
        logit_lengths: `[B]` frames.
        target_lengths: `[B]` labels.
        blank: The blank symbol. A negative one counts from the end.
        clamp: If positive, bounds each element of an utterance's gradient, before the upstream
            gradient and the reduction scale it.
        reduction: `none` or None; `sum`; `mean` or `mean_batch` (the sum over B); `mean_volume`
            (the sum over the number of labels); `mean_per_label` (the mean of cost / U_b).
        fused_log_softmax: If false, `logits` are log-probabilities.
        inplace: Backward writes the gradient over the logits, which saves a tensor of their size;
            a later use of them in the graph is an error. Ignored under `torch.compile` and
            saved-tensor hooks, such as those of checkpointing.
        zero_infinity: An utterance with no path costs 0 instead of infinity.
        validate: If false, a bad length or label makes its utterance NaN instead of raising,
            and nothing waits for a GPU.
        allow_blank_label: Accepts labels equal to `blank`.
        fastemit_lambda: The label arcs' gradient is multiplied by 1 + this. The loss is unchanged.
        delay_penalty: Adds this times `(T_b - 1) / 2 - t` to every label arc.
        topology: `regular`; `modified`, where a label also takes a frame and there is no final
            blank; or `constrained`: modified, and a label also pays the blank of `(t, u+1)`.
        windows: `[B, U, 2]` integers: the first and the last frame at which each label may be
            emitted. Cells that no allowed path visits count as padding.
        hat: P(blank) is the sigmoid of its logit, and the labels share the rest by softmax.

    Returns:
        The loss, in float32, or float64 for float64 logits.

    Raises:
        ValueError, TypeError: For bad input.
    """
    options = check_options(
        blank,
        clamp=clamp,
        fused_log_softmax=fused_log_softmax,
        allow_blank_label=allow_blank_label,
        zero_infinity=zero_infinity,
        validate=validate,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
        topology=topology,
        hat=hat,
    )
    integers = (targets, logit_lengths, target_lengths)
    return loss_of_logits(logits, integers, windows, options, reduction, inplace)


class RNNTLoss(torch.nn.Module):
    """`rnnt_loss` as a module. The arguments are that function's; `windows` goes to `forward`."""

    # For a module that was pickled whole by a release without these.
    fastemit_lambda = 0.0
    delay_penalty = 0.0
    topology = "regular"
    hat = False

    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str | None = "mean",
        fused_log_softmax: bool = True,
        *,
        inplace: bool = False,
        zero_infinity: bool = False,
        validate: bool = True,
        allow_blank_label: bool = False,
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
        topology: str = "regular",
        hat: bool = False,
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        self.blank = integer(blank, "blank")
        self.clamp = real(clamp, "clamp")
        self.reduction = reduction
        self.fused_log_softmax = fused_log_softmax
        self.inplace = inplace
        self.zero_infinity = zero_infinity
        self.validate = validate
        self.allow_blank_label = allow_blank_label
        self.fastemit_lambda = real(fastemit_lambda, "fastemit_lambda")
        self.delay_penalty = real(delay_penalty, "delay_penalty")
        self.topology = TOPOLOGIES[choice(topology, "topology", TOPOLOGIES)]
        self.hat = hat

    def forward(
        self,
        logits: Tensor,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
        windows: Tensor | None = None,
    ) -> Tensor:
        """The loss of a batch."""
        return rnnt_loss(
            logits,
            targets,
            logit_lengths,
            target_lengths,
            self.blank,
            self.clamp,
            self.reduction,
            self.fused_log_softmax,
            inplace=self.inplace,
            zero_infinity=self.zero_infinity,
            validate=self.validate,
            allow_blank_label=self.allow_blank_label,
            fastemit_lambda=self.fastemit_lambda,
            delay_penalty=self.delay_penalty,
            topology=self.topology,
            windows=windows,
            hat=self.hat,
        )
