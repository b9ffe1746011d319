"""The RNN-T functions of k2 and fast_rnnt 1.3, under their signatures. It needs PyTorch.

As there, S is the number of labels and C of symbols, `boundary` is `[B, 4]` with the rows
`[begin_symbol, begin_frame, end_symbol, end_frame]`, and `return_grad` adds `(px_grad, py_grad)`:
the posteriors of the label arcs, `[B, S, T+1]` (`[B, S, T]` unless regular), and of the blank arcs,
`[B, S+1, T]`. Unlike there, empty transcripts, any strides and more labels than frames are taken.
"""

from transduct import _core
from transduct.k2._logprobs import (
    get_rnnt_logprobs,
    get_rnnt_logprobs_joint,
    get_rnnt_logprobs_pruned,
    get_rnnt_logprobs_smoothed,
)
from transduct.k2._losses import rnnt_loss, rnnt_loss_pruned
from transduct.k2._pruning import (
    do_rnnt_pruning,
    get_rnnt_prune_ranges,
    get_rnnt_prune_ranges_deprecated,
)
from transduct.k2._recursion import joint_mutual_information_recursion, mutual_information_recursion
from transduct.k2._simple import rnnt_loss_simple, rnnt_loss_smoothed

__all__ = [
    "do_rnnt_pruning",
    "get_rnnt_logprobs",
    "get_rnnt_logprobs_joint",
    "get_rnnt_logprobs_pruned",
    "get_rnnt_logprobs_smoothed",
    "get_rnnt_prune_ranges",
    "get_rnnt_prune_ranges_deprecated",
    "joint_mutual_information_recursion",
    "mutual_information_recursion",
    "rnnt_loss",
    "rnnt_loss_pruned",
    "rnnt_loss_simple",
    "rnnt_loss_smoothed",
    "with_cuda",
]


def with_cuda() -> bool:
    """Whether this build has the CUDA back end."""
    return _core.built_with_cuda()
