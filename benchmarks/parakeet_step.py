"""The sections of the joiner's benchmark that use Parakeet: its training step, and its joiner."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from real_model import encoded_batch, model_and_processor
from runner import Page, by_torch_operators, megabytes, milliseconds
from targets import Figure
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import transduct.torch
from transduct._cli.bench import parakeet
from transduct._cli.bench.joint_contenders import relative_error
from transduct._cli.bench.measure import Contender
from transduct._cli.bench.recorded_contenders import RecordedInputs

PROMPTS = ("demo-abouttotry", "demo-moreinfo")  # The two whose lengths are nearest to 15 s.
SMOKE_PROMPTS = ("vm-goodbye", "vm-saved")
OTHER_PROMPTS = ("conf-usermenu-162", "demo-moreinfo", "vm-msginstruct", "dir-intro")


def step_of(name: str, model: Any, inputs: dict[str, Any], leaves: Sequence[Tensor]) -> Contender:
    """The step returns the loss, and the gradients of the leaves."""

    def step() -> tuple[Tensor, ...]:
        loss = model(**inputs).loss
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    return Contender(name, step)


def training_step(page: Page) -> Iterator[Figure]:
    """Forward and backward, fused and as transformers has it, with and without the encoder."""
    parakeet.check_sources()
    own, processor = model_and_processor(page.smoke)
    rate = processor.feature_extractor.sampling_rate
    prompts = [parakeet.read_prompt(x, rate) for x in (SMOKE_PROMPTS if page.smoke else PROMPTS)]
    sounds, texts = map(list, zip(*prompts, strict=True))
    inputs = dict(processor(sounds, texts, sampling_rate=rate))
    fused = transduct.torch.fuse(copy.deepcopy(own, {id(own.encoder): own.encoder}))
    models = {"transduct": fused, "transformers": own}
    for model in models.values():
        model.train().encoder.eval()  # Dropping layers at random would give each other work.
    with torch.no_grad():
        encoded = own.get_audio_features(inputs["input_features"], inputs["attention_mask"])
    encoded.pooler_output.requires_grad_()
    rest = {name: inputs[name] for name in ("decoder_input_ids", "labels")}
    rest["encoder_outputs"] = encoded
    after = [
        step_of(
            name, x, rest, [encoded.pooler_output, *x.decoder.parameters(), *x.joint.parameters()]
        )
        for name, x in models.items()
    ]
    loss, *gradients = after[0].step()  # This also loads the code and the weights that both use.

    def errors(output: tuple[Tensor, ...]) -> tuple[float, float]:
        return relative_error(loss, output[0]), max(map(relative_error, gradients, output[1:]))

    after[1].errors = errors
    ours, theirs = page.measure(after, 9, patience=2).values()
    whole = [step_of(name, x, inputs, list(x.parameters())) for name, x in models.items()]
    steps = {
        "After the encoder": (ours, theirs),
        "Whole, encoder included": page.measure(whole, 3, patience=60).values(),
    }
    rows = [
        [name, milliseconds(a), milliseconds(b), megabytes(a), megabytes(b)]
        for name, (a, b) in steps.items()
    ]
    heading = "Step", "Fused, ms", "transformers, ms", "Fused, peak MB", "transformers, peak MB"
    page.table("step", heading, rows)
    yield "after the encoder: time, theirs / ours", theirs.median / ours.median, ">=", 40
    yield "peak memory, theirs / ours", theirs.peak_bytes / max(ours.peak_bytes, 1), ">=", 30
    yield "relative difference of the loss", theirs.loss_error, "<=", 1e-4
    yield "relative difference of the worst gradient", theirs.gradient_error, "<=", 1e-4


def with_wrong_transcripts(batch: parakeet.EncodedBatch) -> parakeet.EncodedBatch:
    """Each recording gets the transcript of the one before it."""
    wrong = batch.copy()
    for name in ("predictor_out", "targets", "target_lengths"):
        wrong[name] = batch[name].roll(1, 0)
    return wrong


def real_joiner(page: Page) -> Iterator[Figure]:
    """The fused loss alone, on `parakeet8`."""
    batch = encoded_batch(page.smoke)
    right, halves, wrong = (
        RecordedInputs("", x, dtype, "cpu")
        for x, dtype in (
            (batch, "float32"),
            (batch, "bfloat16"),
            (with_wrong_transcripts(batch), "float32"),
        )
    )
    right.timed_product_cells = 2**12
    cases = [
        (right, right.fused("float32")),
        (halves, halves.fused("bfloat16")),
        (right, by_torch_operators(right.fused("float32, by PyTorch's operators"))),
        (wrong, wrong.fused("float32, with wrong transcripts")),
    ]
    measured = page.measure([*(step for _, step in cases), *right.products()], 3, patience=2)
    results, products = list(measured.values())[:4], list(measured.values())[4:]
    rows = [
        [
            x.name,
            *(f"{share:.1%}" for share in inputs.shares().values()),
            milliseconds(x),
            megabytes(x),
        ]
        for (inputs, _), x in zip(cases, results, strict=True)
    ]
    page.table("parakeet8", ["Inputs", "Exact", "Kept", "ms", "Peak MB"], rows)
    (kernels, _, operators, mismatched), unit = results, min(x.median for x in products)
    yield "parakeet8 / a product over all cells", kernels.median / unit, "<=", 0.15
    yield "wrong transcripts / that product", mismatched.median / unit, "<=", 1
    yield "PyTorch's operators / our kernels", operators.median / kernels.median, "<=", 5
    yield "PyTorch's operators, peak MB", operators.peak_bytes / 1e6, "<=", 300


def differences(name: str, given: Contender, wanted: Contender, most: float) -> Iterator[Figure]:
    (costs, gradients), (wanted_costs, wanted_gradients) = given.step(), wanted.step()
    yield f"{name}: error of the costs", (costs / wanted_costs - 1).abs().max().item(), "<=", most
    worst = max(map(relative_error, gradients, wanted_gradients))
    yield f"{name}: worst gradient", worst, "<=", 2e-5


def counted_flops(contender: Contender) -> int:
    """The operations of a step's matrix products, the tiles' padding included."""

    def of_addmm_(_sum: Any, left: Any, right: Any, **_: Any) -> int:
        return int(2 * left[0] * left[1] * right[1])

    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: of_addmm_}) as mode:
        contender.step()
    return mode.get_total_flops()


def shortlist(page: Page) -> Iterator[Figure]:
    """The default against `tolerance=0`, and PyTorch's operators against our kernels."""
    batch = encoded_batch(page.smoke)
    prompts = SMOKE_PROMPTS if page.smoke else OTHER_PROMPTS
    batches = {
        "other speech": parakeet.encode(*model_and_processor(page.smoke), prompts),
        "wrong transcripts": with_wrong_transcripts(batch),
        "parakeet8": batch,
    }
    all_inputs = {name: RecordedInputs(name, x, "float32", "cpu") for name, x in batches.items()}
    for name, inputs in all_inputs.items():
        yield from differences(name, inputs.fused(), inputs.fused(tolerance=0), 2e-6)
    inputs = all_inputs["parakeet8"]
    operators = by_torch_operators(inputs.fused())
    yield from differences("operators", operators, inputs.fused(), 2e-5)
    product = 2 * inputs.workload.cells * batch["weight"].numel()
    yield "operators: arithmetic / product", counted_flops(operators) / product, "<=", 0.25
