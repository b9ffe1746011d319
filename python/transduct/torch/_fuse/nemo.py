"""The fused training and validation steps of NeMo's RNN-T and TDT models.

Each such model hands the transcripts to its joint, and gets the loss back, if the joint reports
`fuse_loss_wer`. A fused model's joint always does. NeMo's own flag, `_fuse_loss_wer`, stays as
configured, so that a call without transcripts, and export, do as before.
"""

from typing import Any

import torch
from torch import Tensor

from transduct._models.families import (
    Joiner,
    class_name,
    defined_by,
    is_a,
    nemo_durations,
    nemo_joiner,
    unwrapped,
)
from transduct.torch._fuse.mixin import Mixin, mix_in
from transduct.torch._fuse.refusal import (
    check_not_replaced,
    check_output_layer,
    check_skipped,
    refusal,
)
from transduct.torch._joint import JointRNNTLoss

# The losses inside NeMo's RNNTLoss that we can stand for, and their options, named as ours are.
_LOSS_OPTIONS = {
    "nemo.RNNTLossNumba": ("fastemit_lambda", "clamp"),
    "nemo.TDTLossNumba": ("fastemit_lambda", "clamp", "sigma", "omega"),
    "nemo.RNNTLossPytorch": (),
    "nemo.TDTLossPytorch": ("sigma",),
}


def _checked_joiner(joint: Any) -> Joiner:
    joiner = nemo_joiner(joint)
    if not isinstance(joint, FusedJoint) and defined_by(joint, "forward") != "nemo.RNNTJoint":
        raise TypeError(f"the joint is a {type(joint).__name__}, which has a forward of its own")
    check_not_replaced(joint, "joint", "joint_after_projection")
    *before_output_layer, output_layer = joint.joint_net
    check_output_layer(output_layer)
    check_skipped(joint.joint_net, *before_output_layer)
    normalises = joint.log_softmax
    if normalises is None:
        normalises = not joiner.output_layer.weight.is_cuda
    if normalises and joint.temperature != 1:
        raise TypeError(f"the joint divides its logits by a temperature of {joint.temperature}")
    return joiner


def _loss_options(loss: Any) -> dict[str, Any]:
    if not is_a(loss, "nemo.RNNTLoss") or defined_by(loss, "forward") != "nemo.RNNTLoss":
        raise TypeError(f"its loss is a {type(loss).__name__}, not NeMo's RNNTLoss")
    inner, durations = loss._loss, nemo_durations(loss)
    names = _LOSS_OPTIONS.get(class_name(type(inner)))
    if names is None:
        raise TypeError(f"its loss is a {type(inner).__name__}, which has no fused form")
    check_skipped(loss, inner)
    options = {name: getattr(inner, name) for name in names}
    return {"blank": inner.blank, "durations": durations or None, **options}


class FusedJoint(Mixin):
    """NeMo's RNNTJoint, which returns the fused loss when it is given transcripts."""

    hypotheses: list[Any] | None
    # The model's `loss` and `wer`, in a dict so that they do not become submodules.
    _of_model: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy leaves the model's parts behind. A copy of the model lends it its own."""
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
        """Given `transcripts`: the loss, and the word error rate, its numerator and denominator."""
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
        try:
            joiner, options = _checked_joiner(self), _loss_options(own_loss)
        except TypeError as reason:
            raise refusal(reason) from None
        encoded = self.project_encoder(encoder_outputs.transpose(1, 2))
        predicted = self.project_prednet(decoder_outputs.transpose(1, 2))
        if self.training and self.masking_prob > 0:
            draws = torch.rand(*predicted.shape[:2], 1).to(predicted.device)
            predicted = predicted * (draws > self.masking_prob)
        dropout = joiner.dropout
        loss = JointRNNTLoss(
            activation=joiner.activation,
            negative_slope=joiner.negative_slope,
            dropout=dropout.p if dropout is not None and dropout.training else 0.0,
            reduction="none",
            **options,
        )
        costs = loss(
            encoded, predicted, transcripts, frames, labels, output_layer=joiner.output_layer
        )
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


class FusedNemoModel(Mixin):
    """Stays fused when a part is replaced, as by `change_vocabulary`."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("joint", "loss", "wer"):
            try:
                _fuse_joint(self)
            except TypeError as reason:
                raise refusal(reason) from None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        _fuse_joint(self)


def _fuse_joint(model: Any) -> None:
    joint = unwrapped(getattr(model, "joint", None))
    if joint is None:
        return
    if not isinstance(joint, FusedJoint):
        _checked_joiner(joint)
        mix_in(FusedJoint, joint)
    joint._of_model = {name: getattr(model, name, None) for name in ("loss", "wer")}


def fuse_nemo(model: Any) -> None:
    """Fuse in place, or raise TypeError with the reason."""
    _checked_joiner(unwrapped(model.joint))
    _loss_options(model.loss)
    _fuse_joint(model)
    mix_in(FusedNemoModel, model)
