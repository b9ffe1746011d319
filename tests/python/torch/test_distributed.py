"""The torch.distributed backend, in one job of three processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import distributed_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """The exit status and the output of each."""
    folder = tmp_path_factory.mktemp("job")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    children = []
    try:
        for rank in "012":
            with (folder / rank).open("w") as log:
                command = [sys.executable, distributed_ranks.__file__, rank, folder / "store"]
                children.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        return [
            (child.wait(150), (folder / str(i)).read_text()) for i, child in enumerate(children)
        ]
    finally:
        for child in children:
            child.kill()


@pytest.mark.parametrize("name", distributed_ranks.CHECKS)
def test_backend(ranks, name):
    outputs = [output for _, output in ranks]
    assert all(f"passed {name}\n" in output for output in outputs), "\n".join(outputs)


def test_a_rank_that_leaves_is_named_and_all_exit_cleanly(ranks):
    assert [status for status, _ in ranks] == [0, 0, 0], ranks


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_short_soak_and_ranks_that_are_killed_in_it(hosts):
    soak = [sys.executable, Path(__file__).with_name("soak.py"), "--operations=1500", "--kills=4"]
    soak.append("--within=30")  # Far below the timeout, and safe on a busy machine.
    soak.append(f"--hosts={hosts}")
    run = subprocess.run(soak, capture_output=True, text=True, timeout=300, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("gave the right results") == 3 and "survivors got" in run.stdout


def test_how_ranks_end():
    command = [sys.executable, Path(__file__).with_name("ending_ranks.py")]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert run.returncode == 0 and run.stdout.count("passed") == 5, run.stdout + run.stderr
