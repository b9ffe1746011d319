"""Writes the reference, a page for each public module, from the docstrings. `make docs` runs it.

pdoc finds the members and converts their docstrings. Its own output is HTML, so this file lays
them out as Markdown, which can be read in the repository.
"""

import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path

import pdoc.docstrings
from pdoc.doc import Class, Doc, Function, Module, Namespace

import transduct

FOLDER = Path(__file__).parent
LINE_WIDTH = 100
# The part of a docstring that the losses' options add, which a page shows once.
OPTIONS = re.compile(r"^Keyword Args:\n(.*)", re.S | re.M)


def public_modules() -> list[Module]:
    """The package, and its modules whose names have no leading underscore."""
    names = [x.name for x in pkgutil.iter_modules(transduct.__path__) if not x.name.startswith("_")]
    return [Module.from_name(name) for name in ("transduct", *(f"transduct.{x}" for x in names))]


def public_members(owner: Namespace) -> Iterator[Doc]:
    """A module's classes and functions, or a class's own methods and properties."""
    for name, member in owner.members.items():
        if (name.startswith("_") and name != "__call__") or "@private" in member.docstring:
            continue
        if isinstance(owner, Class) and name not in vars(owner.obj):  # It is inherited.
            continue
        if isinstance(member, Class | Function) or isinstance(vars(owner.obj).get(name), property):
            yield member


def signature(owner: Namespace, member: Doc) -> str:
    """The call with its defaults. Annotations are left out: their text differs by Python."""
    called = inspect.signature(getattr(owner.obj, member.name))
    parameters = [x.replace(annotation=x.empty) for x in called.parameters.values()]
    plain = inspect.Signature([x for x in parameters if x.name != "self"])
    if any(x.name.startswith("_") or x.name == "native" for x in parameters):
        return ""  # Only the package makes objects of this class.
    lines = [f"{member.name}"]
    for i, part in enumerate(re.split(r"(?<=,) ", str(plain))):
        if len(lines[-1]) + len(part) >= LINE_WIDTH:
            lines.append("   ")
        lines[-1] += f" {part}" if i else part
    return "\n".join(["```py", *lines, "```"])


def prose(docstring: str) -> str:
    """A docstring as Markdown. Its sections' titles are bold, so that they are not headings."""
    text = pdoc.docstrings.google(docstring)
    text = re.sub(r"^###### (.*):\n", r"**\1**\n\n", text, flags=re.M)
    text = re.sub(r"(`[^`]*`)|<(?=\w)", lambda found: found[1] or "&lt;", text)
    return re.sub(r" +$", "", text, flags=re.M)


def fields(member: Class) -> Iterator[str]:
    """A list of a dataclass's fields, if any of them has a docstring of its own."""
    names = [x for x in getattr(member.obj, "__dataclass_fields__", ()) if not x.startswith("_")]
    texts = {name: " ".join(member.members[name].docstring.split()) for name in names}
    if any(texts.values()):
        yield prose("\n".join(["Attributes:", *(f"    {x}: {text}" for x, text in texts.items())]))


def sections(owner: Namespace) -> Iterator[str]:
    for member in public_members(owner):
        yield f"{'##' if isinstance(owner, Module) else '###'} `{member.qualname}`"
        if isinstance(member, Class | Function):
            yield signature(owner, member)
        yield prose(OPTIONS.sub("[Options](#options) has the other keywords.", member.docstring))
        if isinstance(member, Class):
            yield from fields(member)
            yield from sections(member)


def options(module: Module) -> Iterator[str]:
    """A section with each option that any function of the module takes."""
    lists = [x for member in public_members(module) for x in OPTIONS.findall(member.docstring)]
    entries = {x.rstrip() for text in lists for x in re.split(r"\n(?=    \w)", text)}
    if entries:
        yield "## Options"
        yield prose("\n".join(["Keyword Args:", *sorted(entries)]))


def pages() -> dict[Path, str]:
    """The text of each page."""
    modules, texts = public_modules(), {}
    for module in modules:
        others = (f"[`{x.fullname}`]({x.fullname}.md)" for x in modules if x is not module)
        names = (f"[`{x.name}`](#{x.name.lower()})" for x in public_members(module))
        parts = [
            "<!-- Written by `make docs`. Edit the docstrings, not this file. -->",
            f"# `{module.fullname}`",
            prose(module.docstring),
            f"On this page: {', '.join(names)}.",
            f"Other modules: {', '.join(others)}.",
            *sections(module),
            *options(module),
        ]
        text = re.sub(r"\n{3,}", "\n\n", "\n\n".join(parts))
        texts[FOLDER / f"{module.fullname}.md"] = text.rstrip() + "\n"
    return texts


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
