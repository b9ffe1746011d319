"""Describes the C interface. pycparser finds the declarations, and the compiler measures them."""

import re
import subprocess
import tempfile
from pathlib import Path

import pycparser
from pycparser import c_ast, c_generator


def find_library(tree):
    """The shared library that was built last, of the release and the development builds."""
    paths = [tree / "build" / build / "src/libtransduct.so" for build in ("release", "dev")]
    built = [path for path in paths if path.exists()]
    if not built:
        raise FileNotFoundError(f"{paths[0]} is not built: run `make release`")
    return max(built, key=lambda path: path.stat().st_mtime)


def exported_symbols(library):
    symbols = _run("nm", "--dynamic", "--defined-only", "--format=just-symbols", library).split()
    return {symbol for symbol in symbols if symbol.startswith("transduct_")}


def describe(include, exported):
    """`include` is the folder of the headers, and `exported` is from `exported_symbols`."""
    headers = "".join(f'#include "{path.resolve()}"\n' for path in sorted(include.rglob("*.h")))
    compiler = ["cc", "-std=c99", f"-I{include}", "-x", "c", "-"]
    source = _run(*compiler, "-E", "-D__attribute__(x)=", "-D__extension__=", text=headers)
    declarations = [
        node
        for node in pycparser.CParser().parse(source).ext
        if Path(node.coord.file).resolve().is_relative_to(include.resolve())
    ]
    interface, measures = _read_declarations(declarations)
    for symbol in exported:
        interface.setdefault(f"c function {symbol}", []).append("exported")
    macros = _run(*compiler, "-E", "-dM", text=headers)
    for macro in re.findall(r"^#define (TRANSDUCT_\w+) \S", macros, re.MULTILINE):
        interface[f"c macro {macro}"] = ["exists"]

    prints = "".join(f'printf("%lld\\n", (long long)({code}));\n' for _, _, code in measures)
    program = f"#include <stddef.h>\n#include <stdio.h>\n{headers}int main(void) {{{prints}}}"
    with tempfile.TemporaryDirectory() as folder:
        _run(*compiler, "-o", f"{folder}/measure", text=program)
        values = _run(f"{folder}/measure").split()
    for (name, label, _), value in zip(measures, values, strict=True):
        interface.setdefault(name, []).append(f"{label} {value}")
    return interface


def _read_declarations(declarations):
    """Returns the facts in the source, and (name, label, C expression) for those to measure."""
    interface, measures, structs = {}, [], {}
    for declaration in declarations:
        nodes = list(_walk(declaration))
        for node in nodes:
            if isinstance(node, c_ast.Enumerator):
                measures.append((f"c constant {node.name}", "value", node.name))
        bodies = [node for node in nodes if isinstance(node, c_ast.Struct) and node.decls]
        if bodies:
            structs[declaration.name] = bodies[0].decls
        elif isinstance(declaration.type, c_ast.FuncDecl):
            interface[f"c function {declaration.name}"] = [_type_of(declaration)]
        elif isinstance(declaration, c_ast.Typedef):
            is_enum = any(isinstance(node, c_ast.Enum) for node in nodes)
            interface[f"c type {declaration.name}"] = ["enum" if is_enum else _type_of(declaration)]

    field_types = [_type_of(field) for fields in structs.values() for field in fields]
    embedded = {word for x in field_types if "*" not in x for word in re.findall(r"\w+", x)}
    for struct, fields in structs.items():
        name = f"c struct {struct}"
        if fields[0].name == "size" and struct not in embedded:
            interface[name] = ["grows at the end"]
        else:
            measures.append((name, "size", f"sizeof({struct})"))
        for field in fields:
            member = f"{name}({field.name})"
            interface[member] = [_type_of(field)]
            measures.append((member, "offset", f"offsetof({struct}, {field.name})"))
            measures.append((member, "size", f"sizeof((({struct}*)0)->{field.name})"))
    return interface, measures


def _walk(node):
    yield node
    for child in node:
        yield from _walk(child)


def _type_of(declaration):
    """Erases the names of parameters, which a C caller does not depend on."""
    for node in _walk(declaration.type):
        if isinstance(node, c_ast.TypeDecl):
            node.declname = None
    return c_generator.CGenerator().visit(declaration.type).strip()


def _run(*command, text=None):
    return subprocess.run(command, input=text, text=True, stdout=subprocess.PIPE, check=True).stdout
