"""The example that joins the loss, the allocator and send and receive."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = str(Path(__file__).parents[3] / "examples" / "split_model.py")


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_two_processes_give_the_losses_of_one(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    alone = losses(capsys.readouterr().out)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*torchrun, "--local-addr", "127.0.0.1", "--nproc-per-node", "2", EXAMPLE]
    split = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert split.returncode == 0, split.stderr
    assert len(alone) == 5 and alone[-1] < alone[0]
    # torchrun gives each rank one thread, so PyTorch may sum in another order.
    assert losses(split.stdout) == pytest.approx(alone, rel=1e-6)
