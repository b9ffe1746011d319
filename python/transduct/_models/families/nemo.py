"""Decodes and fuses NeMo's `EncDecRNNTModel` and its subclasses, as RNN-T or TDT.

NeMo calls the joiner `joint`, and the predictor `decoder`. If the joint's property `fuse_loss_wer`
is true, NeMo's training step passes the transcripts to the joint, and expects the loss and the word
error rate back. `FusedJoint` uses that path: it makes the property true, and returns our loss. The
flag behind the property, `_fuse_loss_wer`, stays as the user configured it, so export and calls
without transcripts behave as before.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from transduct._models.family import RESTART_AFTER_FEATURES, Family, Transducer
from transduct._models.fused import FusedModel, Overrides, refusing
from transduct._models.joiner import Joiner
from transduct._models.predictors import (
    LstmPredictor,
    Predictor,
    PredictorCallback,
    StatelessPredictor,
)
from transduct._models.recognition import (
    check_class_method,
    check_methods,
    class_name,
    is_a,
    unwrapped,
    wrappers_of,
)
from transduct._models.skipped import check_skipped_by_decoder, check_skipped_by_loss
from transduct._models.weights import a_weight, embedding, linear, lstm_layers

_JOINT_METHODS = ("joint", "joint_after_projection", "project_encoder", "project_prednet")
# The losses inside NeMo's RNNTLoss that we can replace, and their options, which have our names.
_LOSS_OPTIONS = {
    "nemo.RNNTLossNumba": ("fastemit_lambda", "clamp"),
    "nemo.TDTLossNumba": ("fastemit_lambda", "clamp", "sigma", "omega"),
    "nemo.RNNTLossPytorch": (),
    "nemo.TDTLossPytorch": ("sigma",),
}


def _has_adapters(module: Any) -> bool:
    return bool(module.is_adapter_available() and module.get_enabled_adapters())


def _joiner(joint: Any, *containers: Any) -> Joiner:
    check_methods(joint, _JOINT_METHODS, ("nemo.RNNTJoint", "nemo.AbstractRNNTJoint"), "joint")
    if _has_adapters(joint):
        raise TypeError("the joint has adapters, which stand between its sum and its activation")
    activation, *between, output_layer = joint.joint_net
    if [class_name(type(layer)) for layer in between] not in ([], ["torch.Dropout"]):
        raise TypeError("the joint has more layers than an activation, dropout and an output layer")
    return Joiner(activation, output_layer, (joint.joint_net, *containers), *between)


def _temperature(joint: Any) -> float:
    """What the joint divides its logits by. NeMo divides only if the joint normalises them."""
    # With `log_softmax=None`, NeMo normalises except on CUDA.
    normalises = not a_weight(joint).is_cuda if joint.log_softmax is None else joint.log_softmax
    return float(joint.temperature) if normalises else 1.0


def _durations(joint: Any, **parts: Any) -> tuple[int, ...]:
    """The model's TDT durations, or () for RNN-T. Raises if the joint and the `parts` disagree."""
    if any(getattr(part, "big_blank_durations", None) for part in parts.values()):
        raise TypeError("the model is a multi-blank transducer")
    stated = {name: tuple(getattr(part, "durations", None) or ()) for name, part in parts.items()}
    durations = max(stated.values(), key=len)
    if len(durations) != joint.num_extra_outputs or not set(stated.values()) <= {(), durations}:
        others = " and ".join(f"its {name} has {list(x) or 'none'}" for name, x in stated.items())
        raise TypeError(
            f"its parts disagree: its joint has {joint.num_extra_outputs} outputs for durations, "
            f"while {others}"
        )
    return durations


# Decoding.


def _lstm_predictor(predictor: Any, projection: Any, tokens: int) -> LstmPredictor:
    check_methods(predictor, ("predict",), ("nemo.RNNTDecoder",), "predictor")
    stack = predictor.prediction["dec_rnn"]
    check_methods(stack, ("forward",), ("nemo.LSTMDropout",), "predictor's LSTM")
    check_skipped_by_decoder(stack, *filter(None, [stack.dropout]))
    if _has_adapters(predictor):
        raise TypeError("the predictor has adapters")
    rows = embedding(predictor.prediction["embed"])[:tokens]
    # The blank is fed only at the start, as zeros, and may have no row.
    rows = torch.nn.functional.pad(rows, (0, 0, 0, tokens - len(rows)))
    rows[predictor.blank_idx] = 0
    return LstmPredictor(rows, lstm_layers(stack.lstm), projection)


def _stateless_predictor(predictor: Any, projection: Any) -> StatelessPredictor:
    """NeMo's stateless predictor, expressed as our `StatelessPredictor`.

    NeMo concatenates one embedding for each recent token, the newest first. Ours is an embedding, a
    convolution, ReLU and a projection. So the convolution copies each channel from the right token,
    once with each sign, and the projection undoes the ReLU: relu(x) - relu(-x) is x.
    """
    check_methods(predictor, ("predict",), ("nemo.StatelessTransducerDecoder",), "predictor")
    net = predictor.prediction
    check_methods(net, ("forward",), ("nemo.StatelessNet",), "predictor")
    check_skipped_by_decoder(net, net.dropout, net.norm)
    slices = [embedding(module) for module in net.embeds]
    rows = torch.cat(slices, 1)
    if not is_a(net.norm, "torch.Identity") or rows[predictor.blank_idx].any():
        raise TypeError("the predictor has a norm, or an embedding of the blank")
    # How many tokens back each channel looks. `picks` is `[channels, context]`, oldest first.
    ages = torch.cat([torch.full(x.shape[1:], age) for age, x in enumerate(slices)])
    picks = torch.nn.functional.one_hot(len(slices) - 1 - ages).float()
    weight, bias = projection
    return StatelessPredictor(
        rows,
        convolution=torch.stack([picks, -picks], 1).flatten(0, 1)[:, None],
        projection=(torch.stack([weight, -weight], 2).flatten(1), bias),
    )


def _predictor_in_pytorch(predictor: Any, projection: Any) -> PredictorCallback:
    """A callback that runs a copy of any NeMo predictor in PyTorch.

    It takes one hypothesis at a time, since we don't know how to batch the predictor's state.
    """
    predictor, projection = copy.deepcopy((predictor, projection))
    device = a_weight(predictor).device

    @torch.no_grad()
    def step(tokens: Any, states: list[Any]) -> tuple[Tensor, list[Any]]:
        outputs, next_states = [], []
        for token, state in zip(tokens.tolist(), states, strict=True):
            label = None if token == predictor.blank_idx else torch.tensor([[token]], device=device)
            output, after = predictor.predict(label, state, add_sos=False, batch_size=1)
            outputs.append(output[:, -1])
            next_states.append(after)
        return projection(torch.cat(outputs)), next_states

    return step


def _predictor(predictor: Any, projection: Any, tokens: int) -> Predictor:
    try:
        weights = linear(projection, "the predictor's projection")
        if is_a(predictor, "nemo.StatelessTransducerDecoder"):
            return _stateless_predictor(predictor, weights)
        return _lstm_predictor(predictor, weights, tokens)
    except TypeError:  # The decoder has no built-in equivalent of this predictor.
        return _predictor_in_pytorch(predictor, projection)


def _read(model: Any) -> Transducer:
    """Reads the decoder's arguments. `read_model` has put the model in evaluation mode for this."""
    # peft, `torch.compile` or data parallelism may have wrapped either part.
    joint, predictor = unwrapped(model.joint), unwrapped(model.decoder)
    joiner = _joiner(joint, joint, *wrappers_of(model.joint)).for_decoder()
    temperature = _temperature(joint)
    if temperature != 1:
        layer = {name: joiner[name] for name in ("weight", "bias") if joiner[name] is not None}
        # The decoder has no temperature, so the output layer takes it in.
        joiner |= {name: x.float() / temperature for name, x in layer.items()}
    durations = _durations(joint, decoding=model.decoding, loss=getattr(model.loss, "_loss", None))
    tokens = len(joiner["weight"]) - len(durations)
    if predictor.blank_idx != tokens - 1:
        raise TypeError(
            f"its parts disagree: its joint's blank is {tokens - 1}, while its decoder's is "
            f"{predictor.blank_idx}"
        )
    greedy = model.cfg.decoding.get("greedy") or {}
    # Parakeet's checkpoints are such models. In a long recording their LSTM can get into a state in
    # which it skips speech, so the decoder restarts it after a long run without a token.
    subsampling = getattr(model.encoder, "subsampling_factor", 0)
    needs_restarts = subsampling and is_a(predictor, "nemo.RNNTDecoder")
    return Transducer(
        predictor=_predictor(predictor, joint.pred, tokens),
        blank=predictor.blank_idx,
        durations=durations,
        max_symbols=greedy.get("max_symbols") or greedy.get("max_symbols_per_step"),
        restart_after=RESTART_AFTER_FEATURES // subsampling if needs_restarts else None,
        tokenizer=getattr(model, "tokenizer", None),
        **joiner,
    )


# Training.


def _joiner_options(joint: Any) -> dict[str, Any]:
    """The arguments of `JointRNNTLoss` that the joint decides."""
    options = _joiner(joint).for_loss()
    check_class_method(joint, "forward", ("nemo.RNNTJoint",), "joint")
    # Hooks on the joint would get the loss where they expect logits. FSDP's hooks don't mind.
    if not (joint._fuse_loss_wer or is_a(joint, "torch.FSDPModule")):
        check_skipped_by_loss(joint)
    if _temperature(joint) != 1:
        raise TypeError(f"the joint divides its logits by a temperature of {joint.temperature}")
    return options


def _loss_options(loss: Any, joint: Any, decoding: Any) -> dict[str, Any]:
    """The arguments of `JointRNNTLoss` that NeMo's loss decides, which must fit the joint."""
    check_methods(loss, ("forward",), ("nemo.RNNTLoss",), "loss")
    inner = loss._loss
    durations = _durations(joint, decoding=decoding, loss=inner)
    names = _LOSS_OPTIONS.get(class_name(type(inner)))
    if names is None:
        raise TypeError(f"its loss is a {type(inner).__name__}, which has no fused form")
    check_skipped_by_loss(loss, inner)
    blank, own = unwrapped(joint.joint_net[-1]).out_features - len(durations) - 1, inner.blank
    if own != blank or tuple(getattr(inner, "durations", ())) != durations:
        tdt = f', loss_name="tdt", loss_kwargs={{"durations": {list(durations)}}}'
        raise TypeError(
            f"its parts disagree: its joint has the blank {blank} and the durations "
            f"{list(durations)}, while its loss is a {type(inner).__name__} with the blank {own}, "
            f"as change_vocabulary can leave it. Set model.loss to RNNTLoss({blank}"
            f"{tdt if durations else ''}), and pass that to model.joint.set_loss"
        )
    options = {name: getattr(inner, name) for name in names}
    return {"blank": blank, "durations": durations or None, **options}


class FusedJoint(Overrides):
    """NeMo's RNNTJoint, which returns the fused loss when it is given transcripts."""

    hypotheses: list[Any] | None
    # The model's parts that the joint needs, in a dict so that they do not become submodules.
    _of_model: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave the model's parts out of a copy. A copied model sets `_of_model` again."""
        return {**super().__getstate__(), "_of_model": None}  # type: ignore[dict-item]

    @property
    def fuse_loss_wer(self: Any) -> bool:
        return bool(self._fuse_loss_wer or self._of_model)

    def set_loss(self: Any, loss: Any) -> None:
        if self._fuse_loss_wer:
            self._loss = loss

    def set_wer(self: Any, wer: Any) -> None:
        if self._fuse_loss_wer:
            self._wer = wer

    def forward(
        self: Any,
        encoder_outputs: Tensor,
        decoder_outputs: Tensor | None,
        **keywords: Any,
    ) -> Any:
        """Given `transcripts`: the loss, and the word error rate, its numerator and denominator.

        The inputs are `[B, channels, T]` and `[B, channels, U+1]`. The loss is None without
        `decoder_outputs`, and the other three are None without `compute_wer`.
        """
        own_forward = super().forward  # type: ignore[misc]
        if keywords.get("transcripts") is None or not self.fuse_loss_wer:
            return own_forward(
                encoder_outputs=encoder_outputs, decoder_outputs=decoder_outputs, **keywords
            )
        names = ("transcripts", "encoder_lengths", "transcript_lengths")
        integers = [keywords.get(name) for name in names]
        if any(tensor is None for tensor in integers):
            raise ValueError("transcripts need encoder_lengths and transcript_lengths")
        loss = None
        if decoder_outputs is not None:
            loss = self._fused_loss(encoder_outputs, decoder_outputs, *integers)
        keep_hypotheses = keywords.get("keep_hypotheses", False)
        self.hypotheses = [] if keep_hypotheses else None
        if not keywords.get("compute_wer"):
            return loss, None, None, None
        if self._fuse_loss_wer:  # With no predictor output, NeMo's forward only decodes.
            _, *rates = own_forward(
                encoder_outputs=encoder_outputs, decoder_outputs=None, **keywords
            )
            return loss, *rates
        return loss, *self._word_errors(encoder_outputs, *integers, keep_hypotheses)

    def _fused_loss(
        self: Any,
        encoder_outputs: Tensor,
        decoder_outputs: Tensor,
        transcripts: Tensor,
        frames: Tensor,
        labels: Tensor,
    ) -> Tensor:
        own_loss = self._loss if self._fuse_loss_wer else self._of_model["loss"]
        with refusing():
            decoding = (self._of_model or {}).get("decoding")
            options = _joiner_options(self) | _loss_options(own_loss, self, decoding)
        encoded = self.project_encoder(encoder_outputs.transpose(1, 2))
        predicted = self.project_prednet(decoder_outputs.transpose(1, 2))
        if self.training and self.masking_prob > 0:  # As NeMo's joint, zero some predictor rows.
            draws = torch.rand(*predicted.shape[:2], 1).to(predicted.device)
            predicted = predicted * (draws > self.masking_prob)
        layer = options.pop("output_layer")
        criterion = self._loss_class(reduction="none", **options)
        costs = criterion(encoded, predicted, transcripts, frames, labels, output_layer=layer)
        fastemit_lambda = options.get("fastemit_lambda", 0.0)
        if fastemit_lambda:  # NeMo reports 1 + lambda times the cost, with the same gradient.
            costs = costs + fastemit_lambda * costs.detach()
        reduced: Tensor = own_loss.reduce(costs, labels)
        return reduced

    def _word_errors(
        self: Any,
        encoder_outputs: Tensor,
        transcripts: Tensor,
        frames: Tensor,
        labels: Tensor,
        keep_hypotheses: bool,
    ) -> Any:
        """What the model itself computes when `fuse_loss_wer` is off."""
        metric = self._of_model["wer"]
        metric.update(
            predictions=encoder_outputs,
            predictions_lengths=frames,
            targets=transcripts,
            targets_lengths=labels,
        )
        if keep_hypotheses:
            self.hypotheses = metric.get_hypotheses()
        rates = metric.compute()
        metric.reset()
        return rates


class FusedNemoModel(FusedModel):
    """A model whose joint is a `FusedJoint`, even a new one that `change_vocabulary` makes."""

    @classmethod
    def check_model(cls, model: Any) -> None:
        joint = unwrapped(model.joint)
        _joiner_options(joint)
        _loss_options(model.loss, joint, model.decoding)

    def _fuse_parts(self: Any) -> None:
        super()._fuse_parts()
        joint = unwrapped(getattr(self, "joint", None))
        if joint is None:  # The joint is being replaced.
            return
        if not isinstance(joint, FusedJoint):
            with refusing():
                _joiner_options(joint)
                self._mix_in(FusedJoint, joint)
        # The metric holds the decoding, and NeMo replaces the two together.
        parts = {name: getattr(self, name, None) for name in ("loss", "wer")}
        joint._of_model = parts | {"decoding": getattr(parts["wer"], "decoding", None)}


FAMILY = Family(classes=("nemo.EncDecRNNTModel",), read=_read, fused=FusedNemoModel)
