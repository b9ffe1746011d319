"""Runs the sections of a benchmark, and writes their tables and plots into its page of the docs.

A section is a function of a `Page`. It measures, gives the page its tables, and yields figures with
their bars, which are printed and never written to the page.
"""

import argparse
import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from targets import Figure, print_figures

from transduct._cli.bench.measure import Contender, Host, Result, measure
from transduct._runtime.machine import describe_machine

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "docs/benchmarks"


def number(value: float) -> str:
    """Three significant digits, or a whole number from 100."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def milliseconds(result: Result) -> str:
    """The median, with the range; or the time of a contender that ran once."""
    if len(result.seconds) == 1:
        return f"{number(1e3 * result.median)} (once)"
    low, high = (number(1e3 * pick(result.seconds)) for pick in (min, max))
    return f"{number(1e3 * result.median)} ({low} to {high})"


def megabytes(result: Result) -> str:
    return number(result.peak_bytes / 1e6)


def error(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}".replace("e-0", "e-")


def built(program: str) -> Path:
    """Build one of the benchmarks' C++ programs, and return its path."""
    call = partial(subprocess.run, cwd=ROOT, check=True)
    call(["cmake", "--preset", "release", "-DTRANSDUCT_BENCHMARKS=ON", "--log-level=WARNING"])
    call(["cmake", "--build", "--preset", "release", "--target", program])
    return ROOT / "build/release/benchmarks" / program


def by_torch_operators(contender: Contender) -> Contender:
    """The same step on the route of the devices that have none of our kernels."""

    def step() -> Any:
        with mock.patch.dict(os.environ, TRANSDUCT_KERNELS="torch"):
            return contender.step()

    return replace(contender, step=step)


@dataclass
class Page:
    """A Markdown file whose figures stand between `<!-- begin NAME -->` and `<!-- end NAME -->`."""

    path: Path
    smoke: bool = False  # Sections then use tiny inputs, to show only that they run.

    def measure(
        self, contenders: Sequence[Contender], repeats: int, patience: float = 5
    ) -> dict[str, Result]:
        """Time the contenders in turns. One that takes over `patience` seconds runs only once."""
        results = measure(contenders, repeats, Host(), 0 if self.smoke else patience)
        return {result.name: result for result in results}

    def _split(self, name: str) -> tuple[str, str, str]:
        """The text before a block, in it and after it."""
        pattern = f"(.*<!-- begin {name} -->\n)(.*)(<!-- end {name} -->.*)"
        found = re.fullmatch(pattern, self.path.read_text(), re.S)
        if not found:
            raise ValueError(f"{self.path} has no markers for {name}")
        return found[1], found[2], found[3]

    def read(self, name: str) -> str:
        return self._split(name)[1].strip()

    def write(self, name: str, text: str) -> None:
        print(f"\n{text}\n", flush=True)
        before, _, after = self._split(name)
        self.path.write_text(f"{before}{text}\n\n{after}")

    def table(self, name: str, heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        lines = [heading, ["---"] * len(heading), *rows]
        self.write(name, "\n".join(f"| {' | '.join(cells)} |" for cells in lines))

    def plot(self, name: str, title: str, results: Sequence[Result]) -> None:
        """Bars of each result's time and peak memory. Ours are those named "transduct..."."""
        from matplotlib.figure import Figure as Drawing

        drawing = Drawing((9, 1 + 0.32 * len(results)), layout="constrained")
        names = [result.name for result in results]
        colours = ["tab:blue" if x.startswith("transduct") else "silver" for x in names]
        panels = {
            "Milliseconds": [1e3 * result.median for result in results],
            "Peak memory, MB": [result.peak_bytes / 1e6 for result in results],
        }
        for axes, label in zip(drawing.subplots(1, 2, sharey=True), panels, strict=True):
            bars = axes.barh(names, panels[label], color=colours)
            axes.bar_label(bars, list(map(number, panels[label])), padding=3)
            axes.set(title=label, xticks=[], xmargin=0.2, ylim=(len(names) - 0.5, -0.5))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        drawing.suptitle(title)
        picture = self.path.with_name(f"{self.path.stem}-{name}.png")
        drawing.savefig(picture, dpi=100)
        self.write(name, f"![{title}]({picture.name})")


Sections = Mapping[str, Callable[[Page], Iterable[Figure]]]


def machine_line(libraries: Sequence[str]) -> str:
    """The processor, and the versions of those of the libraries that are installed."""
    versions = []
    for library in libraries:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{library} {importlib.metadata.version(library)}")
    machine = "{cpu} ({instruction_set}), threads: {threads}".format(**describe_machine())
    return f"Measured on {machine}; {', '.join(versions)}."


def run(name: str, libraries: Sequence[str], timed: Sections, checks: Sections) -> int:
    """The command of the page `name`. Returns its exit status: 1 if a figure misses its bar.

    The `timed` sections make the page. `checks` run only when they are named, and only print.
    """
    sections = {**timed, **checks}
    parser = argparse.ArgumentParser(description=f"Measures, and writes docs/benchmarks/{name}.md.")
    parser.add_argument(
        "sections",
        nargs="*",
        help=f"by default {', '.join(timed)}. On request: {', '.join(checks)}",
    )
    parser.add_argument("--smoke", action="store_true", help="tiny inputs; the page is left alone")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"there is no section {', '.join(sorted(unknown))}")
    chosen = arguments.sections or list(timed)
    page, machine = Page(PAGES / f"{name}.md", arguments.smoke), machine_line(libraries)
    mixes_machines = not set(timed) <= set(chosen) and page.read("machine") != machine
    with tempfile.TemporaryDirectory() as folder:
        if page.smoke or mixes_machines:
            print(f"{page.path} is left alone.")
            page.path = Path(shutil.copy(page.path, folder))
        page.write("machine", machine)
        status = print_figures(sections[section](page) for section in chosen)
    return 0 if page.smoke else status
