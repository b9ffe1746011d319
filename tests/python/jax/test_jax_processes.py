"""What needs a process of its own: two devices, no PyTorch, and the example."""

import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def run(script):
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def test_two_devices_without_pytorch():
    logged = run(HERE / "two_devices.py").stderr
    assert "A cost in shard_map is NaN: logit_lengths: utterance 0 has 70 frames" in logged


def test_the_example_learns():
    printed = run(HERE.parents[2] / "examples/train_jax.py").stdout
    first, *_, last = map(float, re.findall(r"(\S+) nats", printed))
    assert first > 5 and last < 0.3
