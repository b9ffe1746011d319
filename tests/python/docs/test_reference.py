"""docs/api is what the docstrings give, and every public name has a docstring."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

FOLDER = Path(__file__).parents[3] / "docs/api"


@pytest.fixture(scope="module")
def generator():
    pytest.importorskip("pdoc")
    return SimpleNamespace(**runpy.run_path(str(FOLDER / "generate.py")))


def test_the_reference_is_current(generator):
    stored = {path: path.read_text() for path in FOLDER.glob("*.md")}
    assert stored == generator.pages(), "run `make docs`"


def test_every_public_name_has_a_docstring(generator):
    def with_members(owner):
        yield owner
        if isinstance(owner, generator.Namespace):
            for member in generator.public_members(owner):
                yield from with_members(member)

    def is_documented(x):
        # A class would inherit a docstring, and a dataclass makes one from its signature.
        text = vars(x.obj).get("__doc__") if isinstance(x, generator.Class) else x.docstring
        return text and not text.startswith(f"{x.name}(")

    public = [x for module in generator.public_modules() for x in with_members(module)]
    assert {"transduct.torch.rnnt_loss", "transduct.Block.ptr"} <= {x.fullname for x in public}
    assert [x.fullname for x in public if not is_documented(x)] == []
