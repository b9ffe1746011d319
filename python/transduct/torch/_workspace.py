"""What the operators know of the workspace, which carries forward's results to backward."""

from collections.abc import Sequence

from torch import Tensor

from transduct import _core


def sizes_of(targets: Tensor, windows: Tensor | None) -> list[int]:
    """All that backward needs of the integers, since the workspace has its own copy of them."""
    return [*targets.shape, *([] if windows is None else [windows.shape[1]])]


def integers_without_data(sizes: Sequence[int]) -> _core.IntegerViews:
    """Integers in the shapes that `sizes_of` saw, with which backward makes forward's plan."""

    def view(*shape: int) -> _core.View:
        return _core.View("integers", (), 0, "int32", shape, [], -1)

    batch, label_slots, *window_slots = sizes
    return _core.IntegerViews(
        targets=view(batch, label_slots),
        logit_lengths=view(batch),
        target_lengths=view(batch),
        windows=view(batch, window_slots[0], 2) if window_slots else None,
    )


def workspace_size(formula: _core.WorkspaceFormula, targets: Tensor, cells: int) -> int:
    """The plan's, for sizes that a tracing compiler may know only as symbols."""
    per_utterance = formula.per_utterance + targets.shape[1] * formula.per_label_slot
    return formula.fixed + targets.shape[0] * per_utterance + cells * formula.per_cell
