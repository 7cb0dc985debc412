"""Instrumented builds, each with an environment of its own in `build/NAME-env`."""

import importlib.util
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from stress import ROOT

# The last -O wins. Without optimisation the build takes minutes less, and no access is elided.
_COMPILE = "<CMAKE_C_COMPILER> <DEFINES> <INCLUDES> <FLAGS> -O0 -o <OBJECT> -c <SOURCE>"
_ADDRESS = "-fsanitize=address,undefined,fuzzer-no-link -gline-tables-only -fno-omit-frame-pointer"


def run(*command, **how):
    subprocess.run(list(map(str, command)), check=True, timeout=3600, cwd=ROOT, **how)


def build(name, compiler, flags, modules=()):
    """Returns the environment's Python. If `modules` are named, the rest stay as installed."""
    folder, home = ROOT / "build" / name, ROOT / "build" / f"{name}-env"
    tools = os.environ | {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    settings = {
        "Python_EXECUTABLE": sys.executable,
        "CMAKE_C_COMPILER": compiler,
        "CMAKE_C_FLAGS": flags,
        "CMAKE_C_COMPILE_OBJECT": _COMPILE,
    }
    definitions = [f"-D{key}={value}" for key, value in settings.items()]
    run("cmake", "-G", "Ninja", "-B", folder, *definitions, env=tools, stdout=subprocess.DEVNULL)
    run("ninja", "-C", folder, "-j", len(os.sched_getaffinity(0)), *modules, env=tools)

    venv.create(home, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    shutil.copytree(ROOT / "src/pinwire", packages / "pinwire")
    for source in (ROOT / "src").glob("pinwire/**/*.pxd"):
        path = source.relative_to(ROOT / "src").with_suffix("")
        module = ".".join(path.parts)
        if source.with_suffix(".py").exists():
            library = f"{path}{sysconfig.get_config_var('EXT_SUFFIX')}"
            fresh = not modules or module in modules
            origin = folder / library if fresh else importlib.util.find_spec(module).origin
            shutil.copy(origin, packages / library)
    # As plain folders, so that the import hook of the editable install does not come along.
    others = [path for path in sys.path if path.endswith("-packages")] or site.getsitepackages()
    (packages / "others.pth").write_text("\n".join(others))
    script = home / "bin/pinwire"
    script.write_text(f'#!/bin/sh\nexec {home}/bin/python -m pinwire "$@"\n')
    script.chmod(0o755)
    return home / "bin/python"


def with_address_sanitizer(reports, with_fuzzer=False):
    """ASan, UBSan and libFuzzer's counters. Returns a Python, and the variables that it needs."""
    python = build("asan", "clang", _ADDRESS)
    if with_fuzzer:
        runtime = (
            Path(importlib.util.find_spec("atheris").origin).parents[1] / "asan_with_fuzzer.so"
        )
    else:  # this one ignores the counters, and so is faster
        runtime = subprocess.getoutput(
            f"clang -print-file-name=libclang_rt.asan-{os.uname()[4]}.so"
        )
    shutil.rmtree(reports, ignore_errors=True)
    reports.mkdir(parents=True)
    common = f"log_path={reports}/report:print_stacktrace=1"
    return python, os.environ | {
        "LD_PRELOAD": str(runtime),
        "PYTHONMALLOC": "malloc",
        # CPython frees little at exit, and the suite has its own check for leaks.
        "ASAN_OPTIONS": f"{common}:detect_leaks=0:allocator_may_return_null=1"
        ":quarantine_size_mb=32:malloc_context_size=8:max_allocation_size_mb=6000",
        "UBSAN_OPTIONS": common,
    }


def count_reports(reports):
    """Prints each distinct report of a sanitizer, from whichever process."""
    found = {}
    for path in sorted(reports.glob("report.*")):
        for line in path.read_text(errors="replace").splitlines():
            if line.startswith("SUMMARY:"):
                found.setdefault(line, path)
    for line, path in found.items():
        print(f"{line}\n    see {path}")
    print(f"{len(found)} distinct reports")
    return len(found)
