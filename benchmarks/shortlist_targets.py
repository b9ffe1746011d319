"""The shortlist forward pass on a real model: its time, and its error against `tolerance=0`."""

from collections.abc import Iterator

from targets import Figure, print_figures

from transduct._cli.bench import parakeet
from transduct._cli.bench.joint_contenders import relative_error
from transduct._cli.bench.measure import Host, measure
from transduct._cli.bench.recorded_contenders import RecordedInputs
from transduct._runtime.machine import describe_machine

OTHER_PROMPTS = ("conf-usermenu-162", "demo-moreinfo", "vm-msginstruct", "dir-intro")


def with_wrong_transcripts(batch: parakeet.EncodedBatch) -> parakeet.EncodedBatch:
    """Each recording gets the transcript of the one before it."""
    wrong = batch.copy()
    for name in ("predictor_out", "targets", "target_lengths"):
        wrong[name] = batch[name].roll(1, 0)
    return wrong


def against_dense(name: str, batch: parakeet.EncodedBatch, most: float) -> Iterator[Figure]:
    inputs = RecordedInputs(name, batch, "float32", "cpu")
    fused, *products = measure([inputs.fused(), *inputs.products()], 3, Host(), 20)
    unit = min(product.median for product in products)
    shares = "{exact:.1%} exact, {kept:.1%} kept".format(**inputs.shares())
    yield f"{name}, {shares}: {fused.median:.2f} s / product", fused.median / unit, "<=", most
    costs, gradients = inputs.fused().step()
    dense_costs, dense = inputs.fused(tolerance=0).step()
    yield f"{name}, error of the costs", float((costs / dense_costs - 1).abs().max()), "<=", 2e-6
    yield f"{name}, worst gradient", max(map(relative_error, gradients, dense)), "<=", 2e-5


def main() -> int:
    print("{cpu}, {instruction_set}, {threads} threads".format(**describe_machine()))
    batch = parakeet.parakeet8()
    other = parakeet.encode(*parakeet.load_model(), OTHER_PROMPTS)
    groups = (
        against_dense("parakeet8", batch, 0.15),
        against_dense("other speech", other, 1),  # The dense pass takes more than one product.
        against_dense("wrong transcripts", with_wrong_transcripts(batch), 1),
    )
    return print_figures(groups)


if __name__ == "__main__":
    raise SystemExit(main())
