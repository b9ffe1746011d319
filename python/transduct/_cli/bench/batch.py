"""A workload's logits, packed or padded, and the float64 answer to compare with."""

from typing import Any

import numpy as np

from transduct._cli.bench.reference import reference_loss
from transduct._cli.bench.workloads import BLANK, Workload


def utterance_of(workload: Workload, tensor: Any, index: int) -> Any:
    """The `[T, U+1, V]` view of one utterance of a packed or padded array or tensor."""
    frames, labels = workload.shapes[index]
    if tensor.ndim == 4:
        return tensor[index, :frames, : labels + 1]
    rows = tensor[workload.first_row(index) : workload.first_row(index + 1)]
    return rows.reshape(frames, labels + 1, workload.symbols)


def pad(workload: Workload, packed: Any, padded: Any) -> Any:
    """Copy the cells of `packed` into `padded`, and return that."""
    for index in range(len(workload.shapes)):
        utterance_of(workload, padded, index)[...] = utterance_of(workload, packed, index)
    return padded


def _to_numpy(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else array.detach().cpu().double().numpy()


class Answer:
    """The float64 loss and gradient of a workload's largest utterance."""

    def __init__(self, workload: Workload, logits: Any) -> None:
        self._workload = workload
        self._index = int(np.argmax([frames * (labels + 1) for frames, labels in workload.shapes]))
        labels = workload.integers[0][self._index, : workload.shapes[self._index][1]]
        self._cost, self._gradient = reference_loss(self._own(logits), labels, BLANK)

    def _own(self, tensor: Any) -> Any:
        """The largest utterance's part of the logits or of their gradient."""
        return _to_numpy(utterance_of(self._workload, tensor, self._index))

    def errors(self, output: tuple[Any, Any]) -> tuple[float | None, float]:
        """The relative error of the loss and the largest absolute error of the gradient."""
        costs, gradient = output
        return (
            # A peer that returns only the batch's sum has no cost to compare.
            abs(float(_to_numpy(costs)[self._index]) / self._cost - 1) if costs.ndim else None,
            float(np.abs(self._own(gradient) - self._gradient).max()),
        )
