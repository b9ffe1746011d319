"""Runs the installed PyTorch's own distributed_test on Gloo and on our backend, and compares.

    python benchmarks/torch_distributed_test.py [PATTERN]    # Needs the package expecttest.

Each case gets three new processes, forked from one that has imported everything. The exit status
is 1 if a case passes on Gloo and fails on ours.
"""

import collections
import importlib
import multiprocessing
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

RANKS = 3
SECONDS_PER_CASE = 120


def load_cases(backend: str) -> Any:
    """The class of all cases. PyTorch reads the backend's name as it defines them."""
    os.environ.update(
        BACKEND=backend, WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"
    )
    sys.argv[1:] = []
    for module in ("transduct.torch", "torch._dynamo"):
        importlib.import_module(module)
    common = importlib.import_module("torch.testing._internal.common_distributed")
    for feature in ("ddp", "subgroup"):  # The table in which a backend says what it has.
        common.DistTestCases.backend_feature[feature].add(backend)
    suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    return type("Cases", (suite.TestDistBackend, suite.DistributedTest._DistTestBase), {})


def run_rank(cases: Any, rank: int, name: str, folder: Path) -> None:
    """One process of a case, with its output in a file."""
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for output in (sys.stdout, sys.stderr):
        os.dup2(log, output.fileno())
    pipe, _other_end = multiprocessing.Pipe()
    cases._run(rank, name, str(folder / "store"), pipe)


def run_case(cases: Any, name: str, folder: Path) -> tuple[str, str]:
    """The outcome, which is "passed", "skipped" or "failed", and what explains it."""
    if reason := getattr(getattr(cases, name), "__unittest_skip_why__", None):
        return "skipped", reason
    for part in ("barrier", "test_dir"):
        (folder / part).mkdir()
    os.environ.update(TEMP_DIR=str(folder), INIT_METHOD=f"file://{folder}/shared_init_file")
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run_rank, args=(cases, r, name, folder)) for r in range(RANKS)]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + SECONDS_PER_CASE
    while time.monotonic() < deadline and not any(rank.exitcode for rank in ranks):
        running = [rank.sentinel for rank in ranks if rank.exitcode is None]
        if not running:
            break
        wait(running, timeout=1)
    statuses = [rank.exitcode for rank in ranks]
    for rank in ranks:
        rank.kill()
        rank.join()
    if statuses == [0] * RANKS:
        return "passed", ""
    for skip in sys.modules["torch.testing._internal.common_distributed"].TEST_SKIPS.values():
        if skip.exit_code in statuses:
            return "skipped", skip.message
    return "failed", f"exit statuses {statuses}\n{(folder / 'log').read_text()[-1500:]}"


def run_all(backend: str, pattern: str) -> dict[str, tuple[str, str]]:
    """The outcome of each case whose name has `pattern` in it."""
    cases = load_cases(backend)
    outcomes = {}
    for name in dir(cases):
        if name.startswith("test_") and re.search(pattern, name):
            with tempfile.TemporaryDirectory() as folder:
                outcomes[name] = run_case(cases, name, Path(folder))
    return outcomes


def main(pattern: str = "") -> int:
    """Print the counts, and each case that passes only on Gloo."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        gloo, ours = pool.map(run_all, ("gloo", "transduct"), (pattern, pattern))
    for backend, outcomes in (("gloo", gloo), ("transduct", ours)):
        print(backend, dict(collections.Counter(outcome for outcome, _ in outcomes.values())))
    for name, (outcome, reason) in gloo.items():
        if outcome == "failed":
            print(f"{name}: failed on Gloo, and {ours[name][0]} on ours: {reason}")
    behind = [name for name in gloo if gloo[name][0] == "passed" != ours[name][0]]
    for name in behind:
        print(f"{name}: passed on Gloo, but {ours[name][0]} on ours: {ours[name][1]}")
    return int(any(ours[name][0] == "failed" for name in behind))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
