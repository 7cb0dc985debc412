"""Runs Cython on the modules that have changed: translate.py SOURCES OUTPUT MODULE...

Starting Cython takes longer than translating a module, so it is started once and then forked.
"""

import gc
import multiprocessing
import os
import sys
from pathlib import Path
from typing import Any

# The others are imported here so that no child has to.
from Cython.Compiler import Main, ModuleNode, Optimize, ParseTreeTransforms, Pipeline  # noqa: F401

DIRECTIVES = (
    "language_level=3,infer_types=True,cdivision=True,"
    "embedsignature=True,embedsignature.format=python,auto_pickle=False"
)


def is_current(generated: Path) -> bool:
    """The depfile names every .pxd that the module reads. A space in a path rebuilds it."""
    try:
        listed = Path(f"{generated}.dep").read_text().partition(": ")[2].replace("\\\n", " ")
        inputs = [Path(name) for name in listed.split()] + [Path(__file__)]
        return all(path.stat().st_mtime < generated.stat().st_mtime for path in inputs)
    except OSError:
        return False


def translate(sources: Path, module: str, generated: Path) -> bool:
    generated.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{generated}.dep").unlink(missing_ok=True)
    options = ["-X", DIRECTIVES, "--warning-errors", "-I", str(sources)]
    sys.argv = ["cython", *options, f"{sources / module}.py", "-o", str(generated)]
    # Cython's own depfile misses the modules in `from cython.cimports.package import module`.
    inputs, process_pxd = [f"{sources / module}.py"], Main.Context.process_pxd

    def note_pxd(context: Main.Context, source: Any, *rest: object) -> object:
        inputs.append(source.filename)
        return process_pxd(context, source, *rest)

    Main.Context.process_pxd = note_pxd
    try:
        Main.main(command_line=True)
    except SystemExit as stop:
        if stop.code:
            generated.unlink(missing_ok=True)
            return False
    Path(f"{generated}.dep").write_text(f"{module}.c: {' '.join(map(os.path.relpath, inputs))}\n")
    return True


def main(sources: Path, output: Path, modules: list[str]) -> bool:
    jobs = [(sources, module, output / f"{module}.c") for module in modules]
    jobs = [job for job in jobs if not is_current(job[2])]
    gc.disable()  # each child is short-lived
    context = multiprocessing.get_context("fork")
    with context.Pool(len(os.sched_getaffinity(0)), maxtasksperchild=1) as pool:
        return all(pool.starmap(translate, jobs, chunksize=1))


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
