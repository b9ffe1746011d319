"""What version 0.1.0 stored still opens. `stored/expected.pt` has the inputs and the values."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import transduct.torch

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def expected():
    return torch.load(STORED / "expected.pt")


def test_pickled_modules(expected):
    modules = torch.load(STORED / "modules.pt", weights_only=False)
    assert isinstance(modules["plain"], transduct.torch.RNNTLoss)
    assert isinstance(modules["fused"], transduct.torch.JointRNNTLoss)
    assert "JointRNNTLoss" in repr(modules)
    torch.testing.assert_close(modules["plain"](*expected["plain_inputs"]), expected["plain"])
    fused = modules["fused"](*expected["fused_inputs"])
    torch.testing.assert_close(fused, expected["fused"])
    fused.backward()
    assert modules["out"].weight.grad.any()


def test_exported_program(expected):
    program = torch.export.load(STORED / "exported.pt2").module()
    logits = expected["plain_inputs"][0]
    encoded, predicted, *integers = expected["fused_inputs"]
    losses = program(logits, encoded, predicted, expected["weight"], expected["bias"], *integers)
    torch.testing.assert_close(tuple(losses), (expected["plain"], expected["fused"]))


def test_a_former_module_resolves_before_transduct_is_imported():
    pickled_function = b"ctransduct._rnnt\nrnnt_loss\n."
    script = (
        f"import pickle; loaded = pickle.loads({pickled_function}); "
        "import transduct; assert loaded is transduct.rnnt_loss"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
