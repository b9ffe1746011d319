"""Reduces each cell's V logits to the few numbers that the lattice needs, and expands gradients.

These two steps are the only work of a loss that grows with V, so they run on the logits' device,
and only the *reduced rows* go to the host. With D durations or big blanks, a row has 4 + D columns.
"The others" are all the logits that have no column of their own.

    column  reduced row                 its gradient
    0       blank's logit               blank's gradient
    1       the next label's logit      the label's gradient
    2       m, the largest other        m again
    3       the others' sum of e^(x-m)  w, such that another logit x has the gradient w * e^(x-m)
    4...    the durations' logits       their gradients
"""

import math

import torch
from torch import Tensor

from transduct._arrays.route import require_infinities
from transduct._loss.keywords import Options


def real_dtype_of(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the reduced rows, and of the costs, for logits of this dtype."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def _exp_(values: Tensor) -> Tensor:
    """`exp_` by way of `exp2_`, which on a CPU is several times faster, above all on underflow."""
    return values.mul_(math.log2(math.e)).exp2_()


class Reducer:
    """Reduces rows of `symbols` logits on one device. The options must have been checked.

    In its methods, `labels` is `[N]` int64 on that device: each cell's next label, or `blank` if
    the cell has none. With `overwrite`, a method may use `logits` as its scratch memory.
    """

    def __init__(self, options: Options, symbols: int, device: torch.device) -> None:
        require_infinities(device)
        big_blanks = len(options["big_blank_durations"])
        self.tokens = symbols - len(options["durations"])
        self.blank: int = options["blank"] % self.tokens
        # TDT's durations follow the tokens, and big blanks count down from the blank.
        self.duration_columns = [
            *range(self.tokens, symbols),
            *range(self.blank - 1, self.blank - 1 - big_blanks, -1),
        ]
        self._clamp = options["clamp"] if options["clamp"] > 0 else None
        fixed = [[self.blank, *self.duration_columns]]
        self._fixed = torch.tensor(fixed, dtype=torch.int64, device="cpu").to(device)

    def _chosen_columns(self, labels: Tensor) -> Tensor:
        """`[N, 2 + D]`: blank, the label and the durations."""
        fixed = self._fixed.expand(len(labels), -1)
        return torch.cat([fixed[:, :1], labels[:, None], fixed[:, 1:]], 1)

    def reduce(self, logits: Tensor, labels: Tensor, *, overwrite: bool = False) -> Tensor:
        """The `[N, 4 + D]` reduced rows of `[N, V]` logits.

        Where all the others are -inf, or there are none, their largest is the lowest finite number
        and their sum is 0. If one of them is NaN or +inf, their sum is NaN.
        """
        terms = logits.to(real_dtype_of(logits.dtype), copy=not overwrite)
        columns = self._chosen_columns(labels)
        chosen = terms.gather(1, columns)
        terms.scatter_(1, columns, -math.inf)
        largest = terms.amax(1, keepdim=True).clamp(min=torch.finfo(terms.dtype).min)
        total = _exp_(terms.sub_(largest)).sum(1, keepdim=True)
        return torch.cat([chosen[:, :2], largest, total, chosen[:, 2:]], 1)

    def expand(
        self,
        logits: Tensor,
        labels: Tensor,
        gradient: Tensor,
        scale: Tensor,
        *,
        overwrite: bool = False,
    ) -> Tensor:
        """The `[N, V]` gradient of the logits, in the dtype of the reduced rows.

        `gradient` is the `[N, 4 + D]` gradient of the reduced rows. The caller has applied the
        option `clamp` to blank, the label and any big blanks, and this applies it to the others.
        TDT's durations are never clamped. Where the label is blank, blank's column holds the whole
        gradient. `scale` is `[N]`: the gradient of each cell's utterance's cost, which multiplies
        the result after the clamp.
        """
        blank, largest, weight = gradient[:, :1], gradient[:, 2:3], gradient[:, 3:4]
        # A label that is blank is scattered to blank's column too, so both must hold one value.
        label = torch.where(labels[:, None] == self.blank, blank, gradient[:, 1:2])
        scale = scale[:, None]
        chosen = torch.cat([blank, label, gradient[:, 4:]], 1) * scale
        terms = logits.to(real_dtype_of(logits.dtype))
        terms = _exp_(terms.sub_(largest) if overwrite else terms - largest)
        if self._clamp is None:
            terms.mul_(weight * scale)
        else:
            # The others' gradient is never negative, so it needs no lower bound.
            bound = min(self._clamp, torch.finfo(terms.dtype).max)
            terms.mul_(weight).clamp_(max=bound).mul_(scale)
        # The chosen columns may have overflowed above, and are replaced.
        return terms.scatter_(1, self._chosen_columns(labels), chosen)
