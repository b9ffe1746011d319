"""Includes and imports point one way."""

import ast
import graphlib
import importlib.util
import itertools
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# What each part may include, besides itself and the public headers.
MAY_INCLUDE = {
    "include": [],
    "runtime": [],
    "kernels": ["runtime"],
    "lattice": ["runtime", "kernels"],
    "loss": ["runtime", "kernels", "lattice"],
    "joint": ["runtime", "kernels", "lattice"],
    "decode": ["runtime", "kernels", "lattice", "joint"],
    "memory": ["runtime"],
    "comm": ["runtime"],
    "c_api": ["runtime", "memory", "comm"],
    "bindings": ["runtime", "memory", "comm", "c_api"],
}
# A child of the package may import itself and the rows above its own. `__init__` is the root.
PYTHON_LAYERS = [
    ["_core"],
    ["_runtime", "_torch_internals"],
    ["_arrays"],
    ["_text"],
    ["_memory", "_comm", "_loss", "_models"],
    ["_decode", "hooks"],
    ["_moved"],
    ["__init__"],
    ["torch", "jax"],
    ["k2", "speech"],
    ["_cli"],
    ["__main__"],
]
NATIVE_SUFFIXES = {".h", ".hpp", ".c", ".cpp", ".cu", ".cuh"}
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def cycles(uses):
    """`uses[a][b]` says where a uses b. Each cycle found is cut, to find the next."""
    while True:
        try:
            graphlib.TopologicalSorter(uses).prepare()
            return
        except graphlib.CycleError as error:
            nodes = error.args[1][::-1]
            yield "cycle: " + ", ".join(uses[a][b] for a, b in itertools.pairwise(nodes))
            del uses[nodes[0]][nodes[1]]


def part_of(path):
    return "include" if path.parts[0] == "include" else path.parts[1]


def include_violations(root):
    folders = [root / "include", root / "src", root / "python/bindings"]
    files = {path for x in folders for path in x.rglob("*") if path.suffix in NATIVE_SUFFIXES}
    found, uses = [], defaultdict(dict)
    for path in sorted(files):
        user = path.relative_to(root)
        part = part_of(user)
        if part not in MAY_INCLUDE:
            found.append(f"{user} is in an unknown part")
            continue
        for name in INCLUDE.findall(path.read_text()):
            candidates = [(folder / name).resolve() for folder in [path.parent, *folders]]
            used = next((x.relative_to(root) for x in candidates if x in files), None)
            if used is None:
                continue
            if part_of(used) not in [part, "include", *MAY_INCLUDE[part]]:
                found.append(f"{user} may not include {used}")
            elif part_of(used) == part != "include" and used.parent != user.parent:
                uses[user.parent][used.parent] = f"{user} includes {used}"
    return [*found, *cycles(uses)]


def imports_of(path, package, modules):
    """The package's modules that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in modules)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                if f"{source}.{alias.name}" in modules:
                    yield f"{source}.{alias.name}"
                elif source in modules:
                    yield source


def child_of(module):
    return "__init__" if module == "transduct" else module.split(".")[1]


def import_violations(root):
    modules = {}
    for pattern in ("*.pyi", "*.py"):
        for path in sorted((root / "python/transduct").rglob(pattern)):
            name = ".".join(path.relative_to(root / "python").with_suffix("").parts)
            modules[name.removesuffix(".__init__")] = path
    layer = {child: index for index, row in enumerate(PYTHON_LAYERS) for child in row}
    found = [f"{name} is in an unknown part" for name in modules if child_of(name) not in layer]
    if found:
        return found
    uses = defaultdict(dict)
    for user, path in modules.items():
        package = ".".join(path.parent.relative_to(root / "python").parts)
        for used in sorted(set(imports_of(path, package, modules))):
            uses[user][used] = f"{user} imports {used}"
            if child_of(used) != child_of(user) and layer[child_of(used)] >= layer[child_of(user)]:
                found.append(f"{user} may not import {used}")
    return [*found, *cycles(uses)]


@pytest.mark.parametrize("check", [include_violations, import_violations])
def test_the_tree(check):
    violations = check(ROOT)
    assert not violations, "\n".join(violations)


CLEAN_TREE = {
    "include/transduct/rnnt.hpp": "#include <vector>",
    "src/lattice/job.hpp": '#include "transduct/rnnt.hpp"',
    "src/loss/plan.hpp": '#include "lattice/job.hpp"',
    "src/loss/cpu/rows.hpp": '#include "loss/plan.hpp"',
    "python/transduct/__init__.py": "from transduct._loss import rnnt",
    "python/transduct/_core.pyi": "",
    "python/transduct/_loss/options.py": "from transduct import _core",
    "python/transduct/_loss/rnnt.py": "from transduct._loss.options import Options",
    "python/transduct/_loss/__init__.py": "",
    "python/transduct/torch/__init__.py": "import torch",
}


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("src/joint/run.cpp", '#include "lattice/job.hpp"', None),
        ("src/joint/run.cpp", '#include "loss/plan.hpp"', "may not include"),
        ("src/joint/run.cpp", '#include "../loss/plan.hpp"', "may not include"),
        ("src/c_api/rnnt.cpp", "#include <lattice/job.hpp>", "may not include"),
        ("python/bindings/rnnt.cpp", '#include "loss/plan.hpp"', "may not include"),
        ("include/transduct/joint.hpp", '#include "lattice/job.hpp"', "may not include"),
        ("src/loss/rnnt.cpp", '#include "loss/cpu/rows.hpp"', "cycle"),
        ("src/other/file.cpp", "", "unknown part"),
        ("python/transduct/k2/a.py", "import transduct.torch", None),
        ("python/transduct/jax/a.py", "import transduct.torch", "may not import"),
        ("python/transduct/_comm/a.py", "from transduct import torch", "may not import"),
        ("python/transduct/_loss/a.py", "from transduct import rnnt_loss", "may not import"),
        ("python/transduct/_loss/options.py", "def f():\n  from . import rnnt", "cycle"),
        ("python/transduct/other.py", "", "unknown part"),
    ],
)
def test_planted_files(tmp_path, path, text, message):
    for name, content in (CLEAN_TREE | {path: text}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    violations = include_violations(tmp_path) + import_violations(tmp_path)
    assert len(violations) == (1 if message else 0)
    assert all(message in violation for violation in violations)
