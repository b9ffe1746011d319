"""The fused joiner on CUDA beside PyTorch's joiner with torchaudio's loss, and its targets."""

from collections.abc import Iterator
from dataclasses import replace

from targets import Figure, print_figures

from transduct._cli.bench.joint_contenders import JointInputs
from transduct._cli.bench.measure import Host, measure
from transduct._cli.bench.torch_contenders import Gpu
from transduct._cli.bench.workloads import WORKLOADS, Workload


def figures(
    workload: Workload, hidden: int, dtype: str, device: str, meter: Host
) -> Iterator[Figure]:
    for peaked in (False, True):
        inputs = JointInputs(workload, hidden, peaked, dtype, device)
        exact = [step for step in inputs.peers() if step.name.startswith("joiner")]
        fused, *peers = measure([inputs.fused(), *exact], 5, meter)
        name = f"{dtype} H={hidden} {'peaked' if peaked else 'flat'}"
        ratios = {peer.name: peer.median / fused.median for peer in peers}
        if "joiner + torchaudio" in ratios:
            yield f"{name}: torchaudio / fused", ratios["joiner + torchaudio"], ">=", 3
        else:
            print(f"{name}: no torchaudio; unfused / fused is {ratios['joiner + transduct']:.2f}")
        yield f"{name}: peak MB, at {fused.median * 1e3:.1f} ms", fused.peak_bytes / 1e6, "<=", 512


if __name__ == "__main__":
    libri30 = WORKLOADS["libri30"]
    cases = (libri30, 512, "float32"), (replace(libri30, symbols=1030), 640, "bfloat16")
    raise SystemExit(print_figures(figures(*case, "cuda", Gpu()) for case in cases))
