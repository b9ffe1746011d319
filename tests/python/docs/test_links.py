"""Relative links and their anchors lead somewhere, and so do the code's references to pages."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
CODE_FOLDERS = ("benchmarks", "examples", "include", "python", "src", "tests")
CODE_SUFFIXES = {".py", ".c", ".h", ".cpp", ".hpp", ".cu", ".cuh", ".sh"}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


def resolves(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    text = re.sub(r"`[^`]*`", "code", prose(page))
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", text)
    assert [link for link in links if not resolves(page, link)] == []


def test_the_pages_that_code_names_exist():
    files = [x for name in CODE_FOLDERS for x in (ROOT / name).rglob("*")]
    named = {
        (str(file.relative_to(ROOT)), page)
        for file in files
        if file.suffix in CODE_SUFFIXES
        for page in re.findall(r"\bdocs/[\w/.-]+\.md", file.read_text())
    }
    assert named
    assert [(file, page) for file, page in named if not (ROOT / page).exists()] == []
