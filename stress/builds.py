"""Instrumented builds, each with an environment of its own in `build/NAME-env`."""

import compileall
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

# The last flag wins. Without optimisation the build takes minutes less, and no access is elided.
# With -fwrapv, UBSan would not look for signed overflow.
_COMPILE = "<CMAKE_C_COMPILER> <DEFINES> <INCLUDES> <FLAGS> -O0 -fno-wrapv -o <OBJECT> -c <SOURCE>"
_ADDRESS = (
    "-fsanitize=address,undefined -gline-tables-only -fno-omit-frame-pointer"
    f" -fsanitize-ignorelist={ROOT}/stress/ignored.txt"
)
_OLDEST_CLANG = 18  # before it, a child hangs if it is forked while a thread is inside ASan


def run(*command, **how):
    subprocess.run(list(map(str, command)), check=True, timeout=3600, cwd=ROOT, **how)


def build(name, compiler, flags):
    """Returns the environment's Python."""
    folder, home = ROOT / "build" / name, ROOT / "build" / f"{name}-env"
    tools = os.environ | {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    settings = {
        "Python_EXECUTABLE": sys.executable,
        "CMAKE_C_COMPILER": compiler,
        "CMAKE_C_FLAGS": f"{flags} -DPINWIRE_DEBUG",  # which turns on the assertions
        "CMAKE_C_COMPILE_OBJECT": _COMPILE,
    }
    definitions = [f"-D{key}={value}" for key, value in settings.items()]
    # On finding another compiler in its cache, CMake would drop the flags too.
    (folder / "CMakeCache.txt").unlink(missing_ok=True)
    run("cmake", "-G", "Ninja", "-B", folder, *definitions, env=tools, stdout=subprocess.DEVNULL)
    run("ninja", "-C", folder, "-j", len(os.sched_getaffinity(0)), env=tools)

    venv.create(home, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    shutil.copytree(ROOT / "src/pinwire", packages / "pinwire")
    library = f"compiled{sysconfig.get_config_var('EXT_SUFFIX')}"
    shutil.copy(folder / library, packages / "pinwire/_util")
    compileall.compile_dir(packages, quiet=1)
    # As plain folders, so that the import hook of the editable install does not come along.
    others = [path for path in sys.path if path.endswith("-packages")] or site.getsitepackages()
    (packages / "others.pth").write_text("\n".join(others))
    script = home / "bin/pinwire"
    script.write_text(f'#!/bin/sh\nexec {home}/bin/python -m pinwire "$@"\n')
    script.chmod(0o755)
    return home / "bin/python"


def find_clang():
    for name in ("clang", *(f"clang-{version}" for version in range(30, _OLDEST_CLANG - 1, -1))):
        major = subprocess.getoutput(f"{name} -dumpversion").partition(".")[0]
        if major.isdigit() and int(major) >= _OLDEST_CLANG:
            return name
    raise SystemExit(f"this run needs clang {_OLDEST_CLANG} or later, and its sanitizer runtime")


def with_address_sanitizer(reports, with_fuzzer=False):
    """ASan and UBSan. Returns a Python, and the variables that it needs."""
    clang = find_clang()
    if with_fuzzer:
        python = build("fuzzer", clang, f"{_ADDRESS} -fsanitize=fuzzer-no-link")
        runtime = (
            Path(importlib.util.find_spec("atheris").origin).parents[1] / "asan_with_fuzzer.so"
        )
    else:
        python = build("asan", clang, _ADDRESS)
        runtime = subprocess.getoutput(
            f"{clang} -print-file-name=libclang_rt.asan-{os.uname()[4]}.so"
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
