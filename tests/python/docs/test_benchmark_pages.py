"""The benchmarks' runner writes only between a page's markers, and never mixes machines."""

import importlib
import sys
from pathlib import Path

import pytest

BLOCKS = "".join(
    f"{x}?\n<!-- begin {x} -->\nold\n<!-- end {x} -->\n" for x in ("machine", "a", "b")
)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a benchmark of two sections. Returns its exit status and its page."""
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    runner = importlib.import_module("runner")
    monkeypatch.setattr(runner, "PAGES", tmp_path)
    (tmp_path / "page.md").write_text(BLOCKS)

    def run(*arguments, value):
        def section(name):
            def measure(page):
                page.table(name, ["Value"], [[runner.number(value)]])
                yield name, value, "<=", 2

            return measure

        monkeypatch.setattr(sys, "argv", ["page.py", *arguments])
        status = runner.run("page", ["numpy"], {x: section(x) for x in "ab"}, {})
        return status, (tmp_path / "page.md").read_text()

    return run


def test_a_run_replaces_its_blocks_and_reports_a_missed_bar(run):
    status, page = run(value=1.234)
    assert status == 0 and "old" not in page and "Measured on" in page
    assert "a?\n<!-- begin a -->\n| Value |\n| --- |\n| 1.23 |\n\n<!-- end a -->\nb?\n" in page
    status, later = run("b", value=1234.4)
    assert status == 1 and later == "1,234".join(page.rsplit("1.23", 1))


@pytest.mark.parametrize("argument", ["--smoke", "a"])
def test_a_smoke_run_and_a_partial_one_on_another_machine_leave_the_page(run, argument):
    assert run(argument, value=1) == (0, BLOCKS)
