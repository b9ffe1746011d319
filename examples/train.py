"""Train a small transducer on real speech with the fused loss, which never stores the logits."""

from torch import Tensor

from toy.data import Batch
from toy.model import BLANK, Transducer
from toy.training import Experiment, make_parser
from transduct.torch import JointRNNTLoss


class FusedTransducer(Transducer):
    def __init__(self, symbols: int) -> None:
        super().__init__(symbols)
        # The variants are options here, such as fastemit_lambda=0.01.
        self.criterion = JointRNNTLoss(blank=BLANK, activation="relu", reduction="sum")

    def forward(self, batch: Batch) -> Tensor:
        encoded, frames = self.encode(batch)
        predicted = self.predict(batch.targets)
        # The criterion does the work of `self.join`, so that is never called in training.
        return self.criterion(
            encoded,
            predicted,
            batch.targets,
            frames,
            batch.target_lengths,
            output_layer=self.output,
        )


def main() -> None:
    experiment = Experiment(make_parser(__doc__))
    model = FusedTransducer(len(experiment.alphabet)).to(experiment.flags.device)
    experiment.fit(model)
    experiment.report(model)


if __name__ == "__main__":
    main()
