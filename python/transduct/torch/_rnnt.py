"""The replacement for torchaudio's `rnnt_loss` and `RNNTLoss`."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from transduct._loss.options import LossOptions, TopologyOptions
from transduct.torch._keywords import TorchKeywords
from transduct.torch._lattices import Lattices
from transduct.torch._module import LossModule, refuse_scripted_call, with_options_of
from transduct.torch._reduction import check_reduction, reduce

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _RnntOptions(LossOptions, TopologyOptions, total=False):
    """The options of `rnnt_loss` that torchaudio's signature lacks."""


_KEYWORDS = TorchKeywords("rnnt_loss", _RnntOptions)


@_KEYWORDS.documented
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
    windows: Tensor | None = None,
    **options: "Unpack[_RnntOptions]",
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
            (the sum over the number of labels); `mean_per_label` (the mean of cost / U_b). A zero
            divisor counts as 1.
        fused_log_softmax: If false, `logits` are log-probabilities, and only blank and the label
            get a gradient.
        inplace: Backward writes the gradient over the logits, which saves a tensor of their size;
            a later use of them in the graph is an error. That includes an operator that saved its
            own output, such as `log_softmax` or `tanh`. A leaf's `.grad` then shares its memory.
            It is ignored for broadcast logits, under `torch.compile`, which would copy them first,
            and under saved-tensor hooks such as checkpointing's, which would miss the write.
        windows: `[B, U, 2]` integers: the first and the last frame at which each label may be
            emitted. Cells that no allowed path visits count as padding.

    Returns:
        The loss, in float32, or float64 for float64 logits.

    Raises:
        ValueError, TypeError: For bad input.
    """
    checked = _KEYWORDS.check(options, blank, clamp=clamp, fused_log_softmax=fused_log_softmax)
    check_reduction(reduction)
    lattices = Lattices(
        logits, targets, logit_lengths, target_lengths, checked, windows=windows, inplace=inplace
    )
    return reduce(lattices.costs, target_lengths, reduction)


@with_options_of(rnnt_loss)
class RNNTLoss(LossModule):
    """`rnnt_loss` as a module. The arguments are that function's; `windows` goes to `forward`.

    Each is an attribute, which is read at every call.
    """

    @_KEYWORDS.documented
    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str | None = "mean",
        fused_log_softmax: bool = True,
        *,
        inplace: bool = False,
        **options: "Unpack[_RnntOptions]",
    ) -> None:
        super().__init__()
        self._set_options(
            {
                "blank": blank,
                "clamp": clamp,
                "reduction": reduction,
                "fused_log_softmax": fused_log_softmax,
                "inplace": inplace,
                **options,
            }
        )

    def forward(
        self,
        logits: Tensor,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
        windows: Tensor | None = None,
    ) -> Tensor:
        """The loss of a batch."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            refuse_scripted_call()
            return logits  # Never reached, but TorchScript needs a result.
        else:  # TorchScript compiles only the branch that it takes.
            return self._loss(logits, targets, logit_lengths, target_lengths, windows)

    def _loss(
        self,
        logits: Tensor,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
        windows: Tensor | None,
    ) -> Tensor:
        # This stands apart because TorchScript parses all of `forward`, and refuses `**` in a call.
        return rnnt_loss(
            logits, targets, logit_lengths, target_lengths, windows=windows, **self._get_options()
        )
