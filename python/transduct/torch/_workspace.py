"""Shapes for the workspace, the opaque byte tensor that carries forward's results to backward.

The workspace holds its own copy of the targets, lengths and windows, which we call the *integers*.
So backward saves only their shapes, which it needs to rebuild forward's C++ plan.
"""

from collections.abc import Sequence

from torch import Tensor

from transduct import _core


def sizes_of(targets: Tensor, windows: Tensor | None) -> list[int]:
    """`[B, U]` of the targets, followed by U of the windows if there are any."""
    return [*targets.shape, *([] if windows is None else [windows.shape[1]])]


def integers_without_data(sizes: Sequence[int]) -> _core.IntegerViews:
    """Views without memory, in the shapes that `sizes_of` recorded."""

    def view(*shape: int) -> _core.View:
        # No owner, address or strides, and -1 for the host.
        return _core.View("integers", (), 0, "int32", shape, [], -1)

    batch, label_slots, *window_slots = sizes
    return _core.IntegerViews(
        targets=view(batch, label_slots),
        logit_lengths=view(batch),
        target_lengths=view(batch),
        windows=view(batch, window_slots[0], 2) if window_slots else None,
    )


def workspace_size(formula: _core.WorkspaceFormula, targets: Tensor, cells: int) -> int:
    """The workspace's bytes. Python computes them, since traced shapes may be symbolic."""
    per_utterance = formula.per_utterance + targets.shape[1] * formula.per_label_slot
    return formula.fixed + targets.shape[0] * per_utterance + cells * formula.per_cell
