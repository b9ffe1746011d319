"""The RNN-T functions of k2 and fast_rnnt 1.3, under their signatures. It needs PyTorch.

As there, S is the number of labels and C of symbols, `boundary` is `[B, 4]` with the rows
`[begin_symbol, begin_frame, end_symbol, end_frame]`, and `return_grad` adds `(px_grad, py_grad)`:
the posteriors of the label arcs, `[B, S, T+1]` (`[B, S, T]` unless regular), and of the blank arcs,
`[B, S+1, T]`.

Unusual input:

- Empty transcripts, any strides, int32 and 16-bit inputs are accepted. The loss of 16-bit inputs is
  float32. More labels than frames are accepted too, and cost +inf unless the lattice is regular.
- A band that is too narrow for a regular lattice is widened, as the ranges' shape shows.
- `am` and `lm` may favour different symbols by any gap, where fast_rnnt underflows from about 80
  nats. Past about 57 nats the product is made in float64. A cell past about 950 gets a softmax of
  its own, and is as slow as a cell of a whole joiner. -inf masks a symbol, at every scale.
- Padding is used only in the unigram of `am_only_scale`, which k2 defines as the mean over all rows
  of `lm`. There a row of padding that holds NaN or +inf, or only -inf, counts as a row of zeros.
- As in fast_rnnt, a negative `delay_penalty` is ignored, and a label may be `termination_symbol`,
  except with `use_hat_loss`.
- Bad `symbols`, `boundary` or `ranges` are a ValueError that names the entry. A used frame's range
  must be consecutive columns. The checks wait for a GPU, and also run in a compiled graph.

In a training stack:

- Under `torch.compile` and `torch.export` the whole pipeline is one graph, for changing shapes too.
  Regular ranges may be widened, so their width depends on the data: the joiner must not branch on
  it, and without `fullgraph=True` the graph breaks there. PyTorch 2.9 also needs
  `torch._dynamo.config.capture_dynamic_output_shape_ops = True`, as its error says.
- In a graph and under `torch.func`, logits are copied once if there is a `boundary`. `vmap` over
  ranges that are widened differently is a ValueError that names the `s_range` that suits all.
- `delay_penalty`, `lm_only_scale` and `am_only_scale` may be scheduled, as floats or as tensors of
  no dimension, for at most two compilations.
- A second or forward-mode derivative of a loss is refused, and so is a DTensor.
- On CUDA the simple losses' gradient of `am` is summed with atomics, unless
  `torch.use_deterministic_algorithms` is on.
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
