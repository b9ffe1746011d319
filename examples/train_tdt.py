"""Train a token-and-duration transducer (TDT), which also predicts how many frames to skip."""

from typing import Any

from torch import nn

import transduct
from toy.model import BLANK, JOINER_WIDTH
from toy.training import Experiment, make_parser
from train import FusedTransducer
from transduct.torch import JointRNNTLoss

DURATIONS = (0, 1, 2, 3, 4)
SIGMA = 0.05  # Each arc costs this much, which favours paths with fewer and longer steps.


class TdtTransducer(FusedTransducer):
    """Three things change: the output layer, the loss and the decoder all get the durations."""

    def __init__(self, symbols: int) -> None:
        super().__init__(symbols)
        self.output = nn.Linear(JOINER_WIDTH, symbols + len(DURATIONS))
        self.criterion = JointRNNTLoss(
            blank=BLANK, activation="relu", reduction="sum", durations=DURATIONS, sigma=SIGMA
        )

    def decoder(self, **options: Any) -> transduct.Decoder:
        return super().decoder(durations=DURATIONS, **options)


def main() -> None:
    experiment = Experiment(make_parser(__doc__))
    model = TdtTransducer(len(experiment.alphabet)).to(experiment.flags.device)
    experiment.fit(model)
    experiment.report(model)


if __name__ == "__main__":
    main()
