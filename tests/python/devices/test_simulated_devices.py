"""The tests that take `device`, on the simulated ones. Each needs a process of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
# These need gigabytes. `pytest --device npu` runs them too.
LARGE = ["32_bits", "equal_logits"]
NPU = [
    "devices/test_npu.py",
    "devices/test_speech_on_npu.py",
    "devices/test_torch_operators.py",
    "k2",
    "loss/test_contract.py",
    "loss/test_joint.py",
    "loss/test_variants.py",
    "torch/test_alignment.py",
    "torch/test_any_joiner.py",
    "torch/test_durations.py",
    "torch/test_joint_alignment.py",
    "torch/test_joint_tiled.py",
    "torch/test_joint_torch.py",
    "torch/test_torch.py",
    "torch/test_training_stack.py",
]
# It compiles for each new shape, which makes many random batches slow.
SLOW_ON_LAZY = [*LARGE, "librispeech", "small_random_batches", "gradcheck"]
LAZY = [
    "devices/test_torch_operators.py",
    "k2/test_k2_arcs.py",
    "loss/test_contract.py",
    "torch/test_alignment.py",
    "torch/test_any_joiner.py",
    "torch/test_joint_tiled.py",
    "torch/test_torch.py",
]


@pytest.mark.parametrize(
    ("name", "paths", "left_out"),
    [("npu", NPU, LARGE), ("lazy", LAZY, SLOW_ON_LAZY)],
    ids=["npu", "lazy"],
)
def test_the_contract_holds(name, paths, left_out):
    chosen = ["--device", name, "-k", f"not ({' or '.join(left_out)})", *(TESTS / x for x in paths)]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    done = subprocess.run([*command, *chosen], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5_000:]
    assert int(re.findall(r"(\d+) passed", done.stdout)[-1]) > 100
