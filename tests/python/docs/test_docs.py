"""Runs the Python blocks of the README and the docs. The blocks of a page share a namespace."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
BLOCK = re.compile(r"(?:<!-- (fragment|needs: cuda) -->\n)?```python\n(.*?)```", re.S)


def pages():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        blocks = [block for block in BLOCK.findall(page.read_text()) if block[0] != "fragment"]
        name = str(page.relative_to(ROOT))
        if portable := [code for mark, code in blocks if not mark]:
            yield pytest.param(portable, id=name)
        if len(portable) < len(blocks):
            yield pytest.param(
                [code for _, code in blocks], id=f"{name}-cuda", marks=pytest.mark.gpu
            )


@pytest.mark.parametrize("blocks", list(pages()))
def test_examples_run(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for code in blocks:
        exec(code, namespace)
