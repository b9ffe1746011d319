"""The kinds of predictor, as plain arrays of any framework.

A *layer* is a pair `(weight, bias)`, whose bias may be None, or a weight alone. A linear layer's
weight is `[outputs, inputs]`, as in PyTorch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Layer = Any
PredictorCallback = Callable[[NDArray[np.int64], list[Any]], tuple[Any, Sequence[Any]]]


@dataclass(frozen=True, eq=False)
class LstmLayer:
    """A layer of N units. Its gates are in PyTorch's order: input, forget, cell, output.

    `input` is `[4 N, the width below]` and `recurrent` `[4 N, N]`. `gate_norm` is a layer norm of
    all the gates, and `cell_norm` one of the new cell, which is carried on normalised.

    Each of these, like a predictor's other layers, is a pair `(weight, bias)`, whose bias may be
    None, or a weight alone.
    """

    input: Layer
    recurrent: Layer
    gate_norm: Layer = None
    cell_norm: Layer = None
    epsilon: float = 1e-5


@dataclass(frozen=True, eq=False)
class LstmPredictor:
    """Embedding, layer norm, LSTM layers, projection to the joiner's width, layer norm.

    It starts from a state of zeros and the blank. A layer that is None is left out.
    """

    embedding: Any
    layers: Sequence[LstmLayer]
    projection: Layer = None
    embedding_norm: Layer = None
    output_norm: Layer = None
    epsilon: float = 1e-5


@dataclass(frozen=True, eq=False)
class StatelessPredictor:
    """Embedding, convolution over the last few tokens, ReLU, projection to the joiner's width.

    `convolution` is `[channels, embedding width / groups, context]`, as in `torch.nn.Conv1d`.
    It starts from blanks or, with `zero_padding`, from one blank with zeros before it.
    """

    embedding: Any
    convolution: Layer = None
    projection: Layer = None
    zero_padding: bool = False


Predictor = LstmPredictor | StatelessPredictor | PredictorCallback
