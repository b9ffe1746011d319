"""Train with icefall's pruned loss, through `transduct.k2`."""

import torch
from torch import Tensor, nn

from toy.data import Batch
from toy.model import BLANK, JOINER_WIDTH, Transducer
from toy.training import Experiment, make_parser
from transduct import k2

KEPT_CELLS = 5  # Of each frame.


class PrunedTransducer(Transducer):
    """A cheap additive joiner picks a few cells of each frame, and the real one sees only those."""

    def __init__(self, symbols: int) -> None:
        super().__init__(symbols)
        self.simple_encoder_out = nn.Linear(JOINER_WIDTH, symbols)
        self.simple_predictor_out = nn.Linear(JOINER_WIDTH, symbols)

    def forward(self, batch: Batch) -> Tensor:
        encoded, frames = self.encode(batch)
        predicted = self.predict(batch.targets)
        origin = torch.zeros_like(frames)
        boundary = torch.stack([origin, origin, batch.target_lengths, frames], 1).long()
        lattice = {
            "symbols": batch.targets.long(),
            "termination_symbol": BLANK,
            "boundary": boundary,
        }
        simple_loss, posteriors = k2.rnnt_loss_smoothed(
            lm=self.simple_predictor_out(predicted),
            am=self.simple_encoder_out(encoded),
            lm_only_scale=0.25,
            am_only_scale=0.0,
            reduction="sum",
            return_grad=True,
            **lattice,
        )
        ranges = k2.get_rnnt_prune_ranges(*posteriors, boundary, s_range=KEPT_CELLS)
        logits = self.join(*k2.do_rnnt_pruning(encoded, predicted, ranges))
        pruned_loss = k2.rnnt_loss_pruned(logits, ranges=ranges, reduction="sum", **lattice)
        return pruned_loss + simple_loss / 2


def main() -> None:
    experiment = Experiment(make_parser(__doc__))
    model = PrunedTransducer(len(experiment.alphabet)).to(experiment.flags.device)
    experiment.fit(model)
    experiment.report(model)


if __name__ == "__main__":
    main()
