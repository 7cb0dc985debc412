"""Checks that imports point down the layers and form no cycle, in .py, .pyi and .pxd files.

import-linter sees neither `cython.cimports` nor a .pxd, hence this script.
"""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Top first. A module belongs to the longest name here that its own name starts with.
LAYERS = (
    ("__init__", "__main__", "aio", "memory", "cli", "multiprocessing", "torch", "dask"),
    ("_api",),
    ("_wireup",),
    ("_coll", "_queue"),
    ("_codec",),
    ("_protocol",),
    ("_transport",),
    ("_memory.domain",),
    ("_memory.rcache",),
    ("_memory",),
    ("_memory.device",),
    ("_memory.host",),
    ("_memory.cache",),
    ("_memory.array",),
    ("_devices",),
    ("_linux",),
    ("_util", "errors", "_options", "_faults", "_log"),
)
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
MAX_MODULES = 16  # in one folder


def layer_of(module: str) -> str | None:
    found = [name for name in DEPTH if f"{module}.".startswith(f"{name}.")]
    return max(found, key=len, default=None)


def parse(path: Path) -> Iterator[tuple[int, ast.AST]]:
    """The file's Python, each part with the number of lines before it."""
    text = path.read_text()
    if path.suffix != ".pxd":
        yield 0, ast.parse(text)
        return
    text = re.sub(r"#.*", "", text)
    statement = r"(?m)^[ \t]*((?:from\s+\S+\s+)?)c?import\b\s*(\([^)]*\)|(?:\\\n|.)*)"
    for match in re.finditer(statement, text):
        yield text.count("\n", 0, match.start()), ast.parse(f"{match[1]}import {match[2]}")


def walk(node: ast.AST, runs: bool) -> Iterator[tuple[ast.AST, bool]]:
    """Every node, and whether it is there for more than annotations."""
    yield node, runs
    guarded = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in ast.iter_child_nodes(node):
        yield from walk(child, runs and not (guarded and child in node.body))


def imports_in(path: Path, package: tuple[str, ...]) -> Iterator[tuple[int, str, bool]]:
    """The line and the dotted name of each import, and whether it is there for more than types."""
    for offset, tree in parse(path):
        for node, runs in walk(tree, path.suffix != ".pyi"):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = list(package[: len(package) + 1 - node.level]) if node.level else []
                base += [node.module] if node.module else []
                names = [".".join([*base, alias.name]) for alias in node.names]
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                # A module's name in a string is for importlib, wherever the call may be.
                names = re.findall(rf"\A{package[0]}(?:\._\w+)(?:\.\w+)*(?=\.?\Z)", node.value)
            for name in names:
                yield offset + node.lineno, name.removeprefix("cython.cimports."), runs


def violations(root: Path) -> Iterator[str]:
    paths = [path for path in sorted(root.rglob("*")) if path.suffix in (".py", ".pyi", ".pxd")]
    modules = {path: ".".join(path.relative_to(root).with_suffix("").parts) for path in paths}
    graph: dict[str, set[str]] = {module: set() for module in modules.values()}
    for path, module in modules.items():
        layer = layer_of(module)
        if layer is None:
            yield f"{path}: {module.partition('.')[0]} is in no layer"
            continue
        for line, name, runs in imports_in(path, (root.name, *module.split(".")[:-1])):
            package, _, inner = name.partition(".")
            if package != root.name:
                continue
            if DEPTH[layer_of(inner) or "__init__"] < DEPTH[layer]:
                yield f"{path}:{line}: {layer} imports {name}, which lies above it"
            elif runs:
                owner = inner if inner in graph else inner.rpartition(".")[0]
                graph[module] |= {owner} & graph.keys() - {module}
    yield from cycles(graph)
    for folder in sorted({path.parent for path in paths}):
        count = len({path.stem for path in paths if path.parent == folder})
        if count > MAX_MODULES:
            yield f"{folder}: {count} modules, where at most {MAX_MODULES} are allowed"


def cycles(graph: dict[str, set[str]]) -> Iterator[str]:
    while True:
        try:
            graphlib.TopologicalSorter({key: sorted(graph[key]) for key in graph}).prepare()
            return
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            yield f"a cycle of imports: {' -> '.join(cycle)}"
            graph[cycle[0]].remove(cycle[1])


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(__file__).parents[1] / "src" / "pinwire")) or 0)
