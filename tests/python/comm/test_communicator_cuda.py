"""Two processes exchange CUDA memory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.gpu
def test_two_processes_exchange_checked_data_in_stream_order(tmp_path):
    script = Path(__file__).with_name("cuda_ranks.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, script, r, tmp_path], env=environment) for r in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
