"""Every way to compute the costs of a batch: fused, unfused, pruned and by torchaudio."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from speech_model import Transducer
from transduct import k2
from transduct.torch import JointRNNTLoss, multiblank_loss, rnnt_loss, tdt_loss

Integers = tuple[Tensor, Tensor, Tensor]  # The targets, and each utterance's T and U.


class Objective(nn.Module):
    """A model with its loss. This is what gets sharded or compiled, so the loss is inside."""

    def __init__(self, model: Transducer, checkpointed: bool = False) -> None:
        super().__init__()
        recipe = model.recipe
        self.model, self.checkpointed = model, checkpointed
        self.criterion = JointRNNTLoss(
            blank=recipe.blank,
            activation="relu",
            reduction="none",
            fastemit_lambda=recipe.fastemit,
            topology=recipe.topology,
            hat=recipe.hat,
            durations=recipe.durations or None,
            sigma=recipe.sigma,
        )

    def set_delay_penalty(self, penalty: float) -> None:
        """For whichever loss is in use. A new value needs no new compilation."""
        self.criterion.delay_penalty = penalty

    def forward(self, *batch: Tensor) -> Tensor:
        """Each utterance's cost by the model's recipe: +inf where the lattice has no path."""
        if self.checkpointed:
            return checkpoint(self.costs, *batch, use_reentrant=False)
        return self.costs(*batch)

    def costs(
        self, features: Tensor, targets: Tensor, feature_lengths: Tensor, labels: Tensor
    ) -> Tensor:
        model = self.model
        encoded, frames = model.encode(features, feature_lengths)
        predicted, integers = model.predict(targets), (targets, frames, labels)
        if model.recipe.loss == "fused":  # The joiner's activations and logits are never stored.
            return self.criterion(encoded, predicted, *integers, output_layer=model.output)
        loss = LOSSES_OF_LOGITS[model.recipe.loss]
        return loss(model, encoded, predicted, integers, self.criterion.delay_penalty)


def unfused(
    model: Transducer, encoded: Tensor, predicted: Tensor, integers: Integers, penalty: float
) -> Tensor:
    """The loss of [B, T, U+1, V] logits, which any joiner may have made."""
    recipe = model.recipe
    inputs = model.join(encoded[:, :, None], predicted[:, None]), *integers
    options = {
        "blank": recipe.blank,
        "reduction": "none",
        "fastemit_lambda": recipe.fastemit,
        "delay_penalty": penalty,
    }
    if recipe.durations:
        return tdt_loss(*inputs, **options, durations=recipe.durations, sigma=recipe.sigma)
    if recipe.big_blanks:
        return multiblank_loss(
            *inputs, **options, big_blank_durations=recipe.big_blanks, sigma=recipe.sigma
        )
    return rnnt_loss(*inputs, **options, topology=recipe.topology, hat=recipe.hat)


def pruned(
    model: Transducer, encoded: Tensor, predicted: Tensor, integers: Integers, penalty: float
) -> Tensor:
    """An additive joiner picks five cells of each frame, and the real one sees only those."""
    recipe, (targets, frames, labels) = model.recipe, integers
    origin = torch.zeros_like(frames)
    boundary = torch.stack([origin, origin, labels, frames], 1).long()
    options = {
        "symbols": targets.long(),
        "termination_symbol": recipe.blank,
        "boundary": boundary,
        "rnnt_type": recipe.topology,
        "delay_penalty": penalty,
        "reduction": "none",
    }
    simple, posteriors = k2.rnnt_loss_smoothed(
        lm=model.simple_predictor_out(predicted),
        am=model.simple_encoder_out(encoded),
        lm_only_scale=0.25,
        am_only_scale=0.0,
        return_grad=True,
        **options,
    )
    ranges = k2.get_rnnt_prune_ranges(*posteriors, boundary, s_range=5)
    logits = model.join(*k2.do_rnnt_pruning(encoded, predicted, ranges))
    costs = k2.rnnt_loss_pruned(logits, ranges=ranges, use_hat_loss=recipe.hat, **options)
    return costs + simple / 2


def by_torchaudio(
    model: Transducer, encoded: Tensor, predicted: Tensor, integers: Integers, _penalty: float
) -> Tensor:
    from torchaudio.functional import rnnt_loss

    logits = model.join(encoded[:, :, None], predicted[:, None])
    return rnnt_loss(logits, *integers, blank=model.recipe.blank, reduction="none")


LOSSES_OF_LOGITS = {"transduct": unfused, "pruned": pruned, "torchaudio": by_torchaudio}
