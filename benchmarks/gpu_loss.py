"""The CUDA loss beside a device copy and torchaudio, and beside its targets."""

from collections.abc import Iterator

from targets import Figure, print_figures

from transduct._cli.bench.measure import Host, measure
from transduct._cli.bench.torch_contenders import Gpu, Inputs
from transduct._cli.bench.workloads import WORKLOADS, Workload


def figures(
    workload: Workload, dtype: str, target: float, device: str, meter: Host
) -> Iterator[Figure]:
    inputs = Inputs(workload, dtype, device)
    steps = [
        inputs.copies()[0],
        inputs.ours("packed", inputs.packed),
        inputs.ours("in place", inputs.packed, inplace=True),
        inputs.ours("padded", inputs.padded),
        *inputs.peers(),
    ]
    copy, packed, in_place, padded, *peers = measure(steps, 15, meter)
    name = f"{workload.name} {dtype}"
    yield f"{name} / copy ({copy.median * 1e3:.2f} ms)", packed.median / copy.median, "<=", target
    if dtype == "float32":
        audio = [peer.median for peer in peers if peer.name.startswith("torchaudio")]
        if audio:
            yield f"{name} torchaudio / ours, padded", audio[0] / padded.median, ">=", 5
        else:
            print(f"{name} beside torchaudio: not run, as it is not installed")
        extra = padded.peak_bytes - inputs.padded.nbytes
        yield f"{name} bytes a cell beyond a padded gradient", extra / workload.cells, "<=", 48
        yield f"{name} bytes a cell, in place", in_place.peak_bytes / workload.cells, "<=", 48
        yield f"{name} loss error", packed.loss_error, "<=", 1e-6
        yield f"{name} gradient error", packed.gradient_error, "<=", 5e-6


if __name__ == "__main__":
    cases = ("libri30", "float32", 2), ("libri30", "bfloat16", 2.5), ("libri8", "float32", 2.5)
    raise SystemExit(
        print_figures(figures(WORKLOADS[name], *case, "cuda", Gpu()) for name, *case in cases)
    )
