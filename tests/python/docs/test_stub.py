"""_core.pyi is what nanobind writes for the built extension."""

import ast
import subprocess
import sys
from pathlib import Path

PYTHON = Path(__file__).parents[3] / "python"


def declarations(stub):
    """Each function with its arguments. Annotations differ by the version of Python."""
    return [
        (node.name, [x.arg for x in ast.walk(node) if isinstance(x, ast.arg)])
        for node in ast.walk(ast.parse(stub.read_text()))
        if isinstance(node, ast.FunctionDef)
    ]


def test_the_stub_is_current(tmp_path):
    fresh, patterns = tmp_path / "_core.pyi", PYTHON / "bindings/stub_patterns.txt"
    stubgen = [sys.executable, "-m", "nanobind.stubgen", "-m", "transduct._core"]
    subprocess.run([*stubgen, "-p", patterns, "-o", fresh], check=True)
    assert declarations(PYTHON / "transduct/_core.pyi") == declarations(fresh), "run `make docs`"
