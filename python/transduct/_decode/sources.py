"""A PyTorch model of a known family, as the arguments of `Decoder`."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from transduct._decode.predictors import LstmLayer, LstmPredictor, PredictorCallback
from transduct._models import families

# For a model that sets no limit of its own. Speech never has as many tokens in a frame.
_MOST_SYMBOLS = 100


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout, gradients or autocast. Each module gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad(), torch.autocast(_a_weight(model).device.type, enabled=False):
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _a_weight(module: nn.Module) -> Tensor:
    """A tensor with the module's device and dtype."""
    return next((x for x in module.parameters() if x.is_floating_point()), torch.empty(0))


def _is_plain(module: nn.Module, kind: type) -> bool:
    """Whether the module does no more than its class says with the weights that it shows."""
    return type(module) is kind and not module._forward_pre_hooks and not module._forward_hooks


def _linear(module: Any, name: str) -> tuple[Tensor, Tensor | None]:
    """The weight and bias. An adapter such as LoRA's, or a hook, is measured by calling it."""
    if _is_plain(module, nn.Linear):
        return module.weight, module.bias
    if hasattr(module, "in_features"):
        like, width = _a_weight(module), module.in_features
        basis = torch.eye(width, dtype=like.dtype, device=like.device)
        bias = module(basis.new_zeros(1, width))[0].float()
        weight = (module(basis).float() - bias).T
        # An affine map is also right for the opposite inputs, to within a few roundings.
        error = (module(-basis).float() - (bias - weight.T)).abs().max()
        if error <= 16 * torch.finfo(like.dtype).eps * (weight.abs().max() + bias.abs().max()):
            return weight, bias
    raise TypeError(f"{name} is a {type(module).__name__}, which is not a linear layer")


def _norm(module: Any) -> tuple[Tensor, Tensor | None] | None:
    return None if module is None else (module.weight, module.bias)


def _epsilon(*norms: Any) -> dict[str, float]:
    epsilons = {norm.eps for norm in norms if norm is not None}
    if len(epsilons) > 1:
        raise TypeError("two layer norms of the predictor that must share an epsilon don't")
    return {"epsilon": epsilons.pop()} if epsilons else {}


def _lstm_layer(layer: families.LstmLayer) -> LstmLayer:
    input_bias, hidden_bias = (*layer.biases, None, None)[:2]
    return LstmLayer(
        (layer.input_weight, input_bias),
        (layer.hidden_weight, hidden_bias),
        _norm(layer.gate_norm),
        _norm(layer.cell_norm),
        **_epsilon(layer.gate_norm, layer.cell_norm),
    )


def _lstm(parts: families.Transducer, lstm: families.LstmPredictor, tokens: int) -> LstmPredictor:
    rows = min(tokens, lstm.embedding.weight.shape[0])
    embedding = lstm.embedding(torch.arange(rows, device=_a_weight(lstm.embedding).device))
    if lstm.starts_from_zeros:  # The blank is fed only at the start, and may have no row.
        embedding = nn.functional.pad(embedding, (0, 0, 0, tokens - rows))
        embedding[parts.blank] = 0
    return LstmPredictor(
        embedding,
        [_lstm_layer(layer) for layer in lstm.layers],
        projection=_linear(parts.predictor_projection, "the predictor's projection"),
        embedding_norm=_norm(lstm.input_norm),
        output_norm=_norm(lstm.output_norm),
        **_epsilon(lstm.input_norm, lstm.output_norm),
    )


def _nemo_callback(parts: families.Transducer) -> PredictorCallback:
    """Any other predictor of NeMo's, one hypothesis at a time, since its state may be anything."""
    predictor, projection = copy.deepcopy((parts.predictor, parts.predictor_projection))
    device = _a_weight(predictor).device

    @torch.no_grad()
    def step(tokens: Any, states: list[Any]) -> tuple[Tensor, list[Any]]:
        outputs, next_states = [], []
        for token, state in zip(tokens.tolist(), states, strict=True):
            label = None if token == parts.blank else torch.tensor([[token]], device=device)
            output, after = predictor.predict(label, state, add_sos=False, batch_size=1)
            outputs.append(output[:, -1])
            next_states.append(after)
        return projection(torch.cat(outputs)), next_states

    return step


def _read_parts(parts: families.Transducer) -> dict[str, Any]:
    weight, bias = _linear(parts.joiner.output_layer, "the joiner's output layer")
    predictor: LstmPredictor | PredictorCallback
    if parts.lstm is not None:
        predictor = _lstm(parts, parts.lstm, tokens=len(weight) - len(parts.durations))
    elif parts.family == "nemo":
        predictor = _nemo_callback(parts)
    else:
        raise TypeError("the predictor's LSTM has been replaced")
    return {
        "predictor": predictor,
        "weight": weight,
        "bias": bias,
        "blank": parts.blank,
        "activation": parts.joiner.activation,
        "negative_slope": parts.joiner.negative_slope,
        "durations": parts.durations,
        "max_symbols": parts.max_symbols or _MOST_SYMBOLS,
        "tokenizer": getattr(parts.model, "tokenizer", None),
    }


def read_model(model: Any) -> dict[str, Any]:
    """The arguments of `Decoder` that the model decides. It is left as it was."""
    try:
        parts = families.describe(model)
        with _evaluating(parts.model):
            return _read_parts(parts)
    except TypeError as error:
        raise TypeError(
            f"{error}. Give its weights, or a function for its predictor, to transduct.Decoder(...)"
        ) from error
