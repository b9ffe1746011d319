"""Converts a predictor (`_models/predictors.py`) into the arguments of the C++ decoder.

An LSTM or stateless predictor becomes nested dicts of views of its weights, and runs in C++. Any
other predictor is a Python function, which the decoder calls through `CheckedCallback`.
"""

from typing import Any

import numpy as np

from transduct._arrays.frameworks import is_instance
from transduct._decode.host_arrays import host_view, on_host
from transduct._models.predictors import (
    Layer,
    LstmLayer,
    LstmPredictor,
    PredictorCallback,
    StatelessPredictor,
)
from transduct._runtime.arguments import real


class CheckedCallback:
    """Wraps a user's predictor function: checks its results, and converts them to host float32."""

    def __init__(self, callback: PredictorCallback, width: int) -> None:
        self._callback = callback
        self._width = width

    def __call__(self, tokens: list[int], states: list[Any]) -> tuple[Any, list[Any]]:
        result = self._callback(np.array(tokens, np.int64), states)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("the predictor must return a pair: (outputs, states)")
        outputs, next_states = on_host(result[0]), list(result[1])
        if is_instance(outputs, "torch", "Tensor"):
            outputs = outputs.float().numpy()
        outputs = np.require(outputs, np.float32, ["C_CONTIGUOUS", "ALIGNED"])
        if outputs.shape != (len(tokens), self._width):
            raise ValueError(
                f"the predictor's outputs have shape {list(outputs.shape)}, "
                f"but must be [{len(tokens)}, {self._width}]"
            )
        if len(next_states) != len(tokens):
            raise ValueError(
                f"the predictor returned {len(next_states)} states for {len(tokens)} tokens"
            )
        return outputs, next_states


def layer_fields(layer: Layer, prefix: str) -> dict[str, Any]:
    """Views of a layer's weight and bias, or None if absent. Errors put `prefix` before each."""
    if isinstance(layer, tuple) and len(layer) != 2:
        raise TypeError(f"{prefix.rstrip('.')} must be a weight, or a pair (weight, bias)")
    weight, bias = layer if isinstance(layer, tuple) else (layer, None)
    return {
        name: None if array is None else host_view(array, prefix + name)
        for name, array in (("weight", weight), ("bias", bias))
    }


def _layers_of(owner: Any, prefix: str, *names: str) -> dict[str, Any]:
    return {name: layer_fields(getattr(owner, name), f"{prefix}{name}.") for name in names}


def _lstm_layer_fields(layer: LstmLayer, name: str) -> dict[str, Any]:
    if not isinstance(layer, LstmLayer):
        raise TypeError(f"{name} must be an LstmLayer, not {type(layer).__name__}")
    fields = _layers_of(layer, f"{name}.", "input", "recurrent", "gate_norm", "cell_norm")
    return fields | {"epsilon": real(layer.epsilon, f"{name}.epsilon")}


def predictor_fields(predictor: Any, width: int) -> tuple[str, Any]:
    """The predictor's kind, and what the extension takes for it. `width` is the joiner's."""
    if isinstance(predictor, LstmPredictor):
        layers = [_lstm_layer_fields(x, f"layers[{i}]") for i, x in enumerate(predictor.layers)]
        return "lstm", {
            "embedding": host_view(predictor.embedding, "embedding"),
            "layers": layers,
            "epsilon": real(predictor.epsilon, "epsilon"),
            **_layers_of(predictor, "", "projection", "embedding_norm", "output_norm"),
        }
    if isinstance(predictor, StatelessPredictor):
        return "stateless", {
            "embedding": host_view(predictor.embedding, "embedding"),
            "zero_padding": bool(predictor.zero_padding),
            **_layers_of(predictor, "", "convolution", "projection"),
        }
    if not callable(predictor):
        raise TypeError(
            "predictor must be an LstmPredictor, a StatelessPredictor or a function, "
            f"not {type(predictor).__name__}"
        )
    return "callback", CheckedCallback(predictor, width)
