"""`make gpu-check`: build for the card at hand, test, sanitize and benchmark, with no network.

Each step has a process and a deadline of its own, and its result is printed as it ends.
"""

import argparse
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import gpu_process
from gpu_group import Setting, run_group
from gpu_process import ROOT

Result = tuple[bool | None, str]  # Whether it passed (None: not run), and a line about it.
Step = Callable[[str, float, Setting], Result]  # It is given its name and its seconds.

SITE = ROOT / "build" / "gpu-check" / "site"
# These tests need PyTorch's cache, measure waits or memory, or start compilers and processes.
NOT_SANITIZED = "not (graph or replay or captur or wait or memory or compil or process)"
BENCHMARK_LINES = 24


def command(arguments: list[str], name: str, seconds: float, setting: Setting) -> Result:
    log = setting.logs / f"{name}.log"
    status = gpu_process.run(arguments, log, setting.variables, time.monotonic() + seconds)
    last = "".join(output_of(log)[-1:])
    return status == 0, last if status == 0 else f"{gpu_process.describe(status)}: {last}"


def output_of(log: Path) -> list[str]:
    """The lines after the first, which is the command."""
    return log.read_text(errors="replace").strip().splitlines()[1:]


def device(name: str, seconds: float, setting: Setting) -> Result:
    card = "'no GPU: a rehearsal'" if setting.rehearsal else "torch.cuda.get_device_name()"
    probe = f"import numpy, pytest, torch; print({card}, 'with PyTorch', torch.__version__)"
    return command([sys.executable, "-c", probe], name, seconds, setting)


def build(name: str, seconds: float, setting: Setting) -> Result:
    with_cuda = not setting.rehearsal or "CUDAARCHS" in os.environ
    if with_cuda and not shutil.which("nvcc"):
        return False, "nvcc is not on PATH"
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation", "-v"]
    install += ["--no-deps", "--upgrade", "--target", str(SITE), "."]
    install += [f"--config-settings=cmake.define.TRANSDUCT_CUDA={'ON' if with_cuda else 'OFF'}"]
    install += [f"--config-settings=build-dir={SITE.with_name('cmake')}"]
    # CMake reads CUDAARCHS only once, and the folder may have been configured for another card.
    cards = os.environ.get("CUDAARCHS", "native")
    install += [f"--config-settings=cmake.define.CMAKE_CUDA_ARCHITECTURES={cards}"]
    return command(install, name, seconds, setting)


def package(name: str, seconds: float, setting: Setting) -> Result:
    """Without this, a build that can't use the card would only skip every test."""
    probe = "import transduct; print(transduct.__file__)"
    if not setting.rehearsal:
        probe += "; transduct.Stream('cuda').synchronize()"
    return command([sys.executable, "-c", probe], name, seconds, setting)


def values(name: str, seconds: float, setting: Setting) -> Result:
    return run_group(name, name, seconds, setting)


def sanitize(name: str, seconds: float, setting: Setting) -> Result:
    tool, group = name.split("-")
    if not shutil.which("compute-sanitizer"):
        if setting.rehearsal:
            return run_group(name, group, seconds, setting, [], NOT_SANITIZED)
        return None, "compute-sanitizer is not on PATH"
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    sanitizer += ["--report-api-errors", "no"]  # We check our calls; PyTorch makes some to probe.
    sanitizer += ["--kernel-name", "kns=transduct"]
    if setting.rehearsal:
        sanitizer += ["--require-cuda-init", "no"]
    # Without PyTorch's cache each tensor is an allocation, whose bounds memcheck knows.
    uncached = replace(
        setting, variables=setting.variables | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    )
    return run_group(name, group, seconds, uncached, sanitizer, NOT_SANITIZED)


def benchmark(script: Path, name: str, seconds: float, setting: Setting) -> Result:
    if setting.rehearsal:
        importing = f"import sys; sys.path.insert(0, {str(script.parent)!r}); import {script.stem}"
        imported, line = command([sys.executable, "-c", importing], name, seconds, setting)
        return (None, "it imports") if imported else (False, line)
    passed, line = command([sys.executable, str(script)], name, seconds, setting)
    for figure in output_of(setting.logs / f"{name}.log")[-BENCHMARK_LINES:]:
        setting.say(f"  {figure}")
    return passed, "" if passed else line


def plan() -> dict[str, tuple[Step, float]]:
    """Each step and its seconds. Send and recv come last, since a fault there can hang the card."""
    steps: dict[str, tuple[Step, float]] = {
        "device": (device, 240),  # The first import of PyTorch may read gigabytes from a slow disk.
        "build": (build, 480),
        "package": (package, 60),
    }
    steps |= dict.fromkeys(["loss", "variants", "joiner", "other", "allocator"], (values, 150))
    for tool, seconds in ("memcheck", 45), ("racecheck", 30), ("synccheck", 20):
        steps |= {f"{tool}-{x}": (sanitize, seconds) for x in ("loss", "variants", "joiner")}
    first = [ROOT / "benchmarks" / f"gpu_{x}.py" for x in ("loss", "joint", "allocator")]
    last = ROOT / "benchmarks" / "gpu_comm.py"
    for script in [*first, *sorted(set(ROOT.glob("benchmarks/gpu_*.py")) - {*first, last}), last]:
        if script == last:
            steps["send"] = (values, 150)
        steps[script.stem.replace("gpu_", "bench-")] = (partial(benchmark, script), 70)
    return steps


def parse(steps: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu_check", description=__doc__)
    add = parser.add_argument
    add("only", nargs="*", help=f"steps, or how their names start: {' '.join(steps)}")
    add("--logs", type=Path, default=SITE.with_name("logs"), help="the folder for the logs")
    add("--site", type=Path, help="a folder that holds the built package, in place of the build")
    add("--tests", type=Path, default=Setting.tests, help="the folder of the tests")
    add("-k", dest="selection", default="", help="only the tests that match, as in pytest")
    add("--patience", type=float, default=Setting.patience, help="seconds until a test is hung")
    add("--stretch", type=float, default=1, help="multiplies the deadline of each step")
    add("--rehearse", action="store_true", help="run on the CPU whatever can run there")
    options = parser.parse_args()
    for start in options.only:
        if not any(name.startswith(start) for name in steps):
            parser.error(f"no step is called {start}; the steps are {' '.join(steps)}")
    return options


def main() -> int:
    steps = plan()
    options = parse(list(steps))
    names = [name for name in steps if name.startswith(tuple(options.only or [""]))]
    if options.site is not None:
        names = [name for name in names if name != "build"]
    elif not SITE.exists() and names != ["device"]:
        names = [name for name in steps if name in (*names, "build")]
    if not options.rehearse and names != ["device"]:
        names = [name for name in steps if name in (*names, "package")]
    logs = options.logs.resolve()
    logs.mkdir(parents=True, exist_ok=True)

    def say(line: str) -> None:
        print(line, flush=True)
        with (logs / "summary.txt").open("a") as summary:
            print(line, file=summary)

    path = [(options.site or SITE).resolve(), Path(__file__).parent, os.environ.get("PYTHONPATH")]
    setting = Setting(
        logs=logs,
        variables={"PYTHONPATH": os.pathsep.join(str(folder) for folder in path if folder)},
        say=say,
        tests=options.tests.resolve(),
        rehearsal=options.rehearse,
        patience=options.patience,
        selection=options.selection,
    )
    # So that the running step's processes are ended too.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(1))
    say(f"The logs are in {logs}")
    failed = []
    for name in names:
        step, seconds = steps[name]
        (logs / f"{name}.log").unlink(missing_ok=True)
        start = time.monotonic()
        passed, line = step(name, seconds * options.stretch, setting)
        word = {True: "passed", False: "FAILED", None: "not run"}[passed]
        say(f"{name:20}{word:8}{time.monotonic() - start:4.0f} s  {line}")
        if passed is False:
            failed.append(name)
            if step in (device, build, package):
                break
    say(f"Failed: {' '.join(failed)}" if failed else "Nothing failed")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
