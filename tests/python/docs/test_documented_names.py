"""Every name of the package that the README or the docs show exists."""

import pkgutil
import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
MANUAL = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])


def test_documented_names_exist():
    names = set(re.findall(r"(?<![\w./])transduct(?:\.[A-Za-z]\w*)+", MANUAL))
    for module, members in re.findall(r"^from (transduct\S*) import ([\w, ]+)", MANUAL, re.M):
        names |= {f"{module}.{member.split()[0]}" for member in members.split(",")}
    names = {name for name in names if not name.endswith((".h", ".hpp", ".md"))}  # Files.
    assert "transduct.torch.rnnt_loss" in names
    for name in sorted(names):
        pkgutil.resolve_name(name)
