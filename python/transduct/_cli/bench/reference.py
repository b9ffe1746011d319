"""The loss by its definition, in float64 NumPy: what the kernels are measured against."""

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]


def reference_loss(
    logits: NDArray[np.floating], labels: NDArray[np.integer], blank: int
) -> tuple[float, Doubles]:
    """The cost and gradient of one utterance's `[T, U+1, V]` logits, which must have a path."""
    frames, width, _ = logits.shape
    scores = logits.astype(np.float64)
    scores -= scores.max(axis=2, keepdims=True)
    softmax = np.exp(scores)
    total = softmax.sum(axis=2)
    softmax /= total[..., None]
    columns = np.arange(width - 1)
    # The `[T, U+1]` log-probabilities of the blank arcs, which stay at u, and of the label arcs.
    stay = scores[..., blank] - np.log(total)
    emit = np.full((frames, width), -np.inf)
    emit[:, :-1] = scores[:, columns, labels] - np.log(total[:, :-1])

    # One row and column of -inf surround the sums; index -1 reaches them too.
    alpha = np.full((frames + 1, width + 1), -np.inf)
    beta = alpha.copy()
    alpha[0, 0] = beta[frames, width - 1] = 0
    diagonals = []  # The cells with one t + u depend only on the neighbouring diagonal.
    for level in range(frames + width - 1):
        u = np.arange(max(0, level - frames + 1), min(level + 1, width))
        diagonals.append((level - u, u))
    for t, u in diagonals[1:]:
        alpha[t, u] = np.logaddexp(
            alpha[t - 1, u] + stay[t - 1, u], alpha[t, u - 1] + emit[t, u - 1]
        )
    for t, u in reversed(diagonals):
        beta[t, u] = np.logaddexp(stay[t, u] + beta[t + 1, u], emit[t, u] + beta[t, u + 1])

    # `stayed` and `emitted` are the posteriors of the blank arcs and of the label arcs.
    before = alpha[:-1, :-1] - beta[0, 0]
    stayed = np.exp(before + stay + beta[1:, :-1])
    emitted = np.exp(before + emit + beta[:-1, 1:])
    gradient: Doubles = softmax * (stayed + emitted)[..., None]
    gradient[..., blank] -= stayed
    gradient[:, columns, labels] -= emitted[:, :-1]
    return -float(beta[0, 0]), gradient
