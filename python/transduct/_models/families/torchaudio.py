"""torchaudio's `RNNT`, which can be decoded but has no loss to fuse."""

from typing import Any

from transduct._models.family import Family, Transducer
from transduct._models.joiner import Joiner
from transduct._models.predictors import Layer, LstmLayer, LstmPredictor
from transduct._models.recognition import check_methods, is_a
from transduct._models.skipped import check_skipped_by_decoder
from transduct._models.weights import embedding, linear


def _norms(**modules: Any) -> dict[str, Layer]:
    """The weights of these layer norms by name, and their shared `epsilon`. Skips `Identity`."""
    check_skipped_by_decoder(*modules.values())
    norms = {name: x for name, x in modules.items() if not is_a(x, "torch.Identity")}
    for norm in norms.values():
        check_methods(norm, ("forward",), ("torch.LayerNorm",), "predictor's norm")
    epsilons = {norm.eps for norm in norms.values()}
    if len(epsilons) > 1:
        raise TypeError("two layer norms of the predictor that must share an epsilon don't")
    epsilon = {"epsilon": epsilons.pop()} if epsilons else {}
    return {name: (norm.weight, norm.bias) for name, norm in norms.items()} | epsilon


def _lstm_layer(cell: Any) -> LstmLayer:
    check_methods(cell, ("forward",), ("torchaudio._CustomLSTM",), "predictor's layer")
    check_skipped_by_decoder(cell)
    return LstmLayer(
        linear(cell.x2g, "a part of the predictor's LSTM"),
        linear(cell.p2g, "a part of the predictor's LSTM"),
        **_norms(gate_norm=cell.g_norm, cell_norm=cell.c_norm),
    )


def _predictor(predictor: Any) -> LstmPredictor:
    check_methods(predictor, ("forward",), ("torchaudio._Predictor",), "predictor")
    check_skipped_by_decoder(predictor, predictor.dropout)
    return LstmPredictor(
        embedding(predictor.embedding),
        [_lstm_layer(cell) for cell in predictor.lstm_layers],
        projection=linear(predictor.linear, "the predictor's projection"),
        **_norms(
            embedding_norm=predictor.input_layer_norm, output_norm=predictor.output_layer_norm
        ),
    )


def _read(model: Any) -> Transducer:
    check_methods(model, ("predict", "join"), FAMILY.classes, "model")
    check_methods(model.joiner, ("forward",), ("torchaudio._Joiner",), "joiner")
    joiner = Joiner(model.joiner.activation, model.joiner.linear, (model.joiner,)).for_decoder()
    blank = len(joiner["weight"]) - 1  # The model names none. Its recipes use the last token.
    return Transducer(predictor=_predictor(model.predictor), blank=blank, **joiner)


FAMILY = Family(
    classes=("torchaudio.RNNT",),
    read=_read,
    fused="torchaudio's RNNT returns logits and leaves the loss to its caller",
)
