"""Checks that imports and cimports point down the layers, in .py, .pyi and .pxd files.

import-linter sees neither `cython.cimports` nor a .pxd, hence this script.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Top first. Modules of one layer may import each other.
LAYERS = (
    ("__init__", "__main__", "aio", "memory", "cli"),
    ("_api", "_wireup"),
    ("_codec",),
    ("_protocol",),
    ("_transport",),
    ("_memory",),
    ("_devices",),
    ("_linux",),
    ("_util", "errors", "_options", "_faults", "_interrupts", "_warn", "_log"),
)
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imports_in(path: Path, package: tuple[str, ...]) -> Iterator[tuple[int, str]]:
    """The line and the dotted name of everything that the file imports."""
    text = path.read_text()
    if path.suffix == ".pxd":
        text = re.sub(r"#.*", "", text)
        statement = r"(?m)^[ \t]*((?:from\s+\S+\s+)?)c?import\b\s*(\([^)]*\)|(?:\\\n|.)*)"
        found = [
            (text.count("\n", 0, match.start()), f"{match[1]}import {match[2]}")
            for match in re.finditer(statement, text)
        ]
    else:
        found = [(0, text)]
    for offset, source in found:
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                base = []
            elif isinstance(node, ast.ImportFrom):
                base = list(package[: len(package) + 1 - node.level]) if node.level else []
                base += [node.module] if node.module else []
            else:
                continue
            for alias in node.names:
                name = ".".join([*base, alias.name]).removeprefix("cython.cimports.")
                yield offset + node.lineno, name


def violations(root: Path) -> Iterator[str]:
    for path in sorted(root.rglob("*")):
        if path.suffix not in (".py", ".pyi", ".pxd"):
            continue
        parts = path.relative_to(root).with_suffix("").parts
        if parts[0] not in DEPTH:
            yield f"{path}: {parts[0]} is in no layer"
            continue
        for line, name in imports_in(path, (root.name, *parts[:-1])):
            package, layer, *_ = [*name.split("."), "__init__"]
            if package == root.name and DEPTH.get(layer, 0) < DEPTH[parts[0]]:
                yield f"{path}:{line}: {parts[0]} imports {name}, which lies above it"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(__file__).parents[1] / "src" / "pinwire")) or 0)
