"""Builds pinwire and the drivers of its caches with ThreadSanitizer, and runs them."""

import shutil
import subprocess
import sys
import sysconfig

from stress import ROOT, builds

FLAGS = "-fsanitize=thread -g1 -Wno-tsan"
HOME = ROOT / "build/races"

python = builds.build("tsan", "gcc", FLAGS)

shutil.rmtree(HOME, ignore_errors=True)
HOME.mkdir()
for suffix in ("py", "pxd"):
    shutil.copy(ROOT / f"stress/races/drivers.{suffix}", HOME)
builds.run(
    sys.executable, "-m", "cython", "-3", "-X", "cdivision=True", "-Isrc", HOME / "drivers.py"
)
options = ["-shared", "-fPIC", *FLAGS.split(), "-Isrc", "-I", sysconfig.get_path("include")]
builds.run("gcc", *options, HOME / "drivers.c", "-o", HOME / "drivers.so")

variables = {
    "LD_PRELOAD": subprocess.getoutput("gcc -print-file-name=libtsan.so"),
    "TSAN_OPTIONS": f"log_path={HOME}/report:hard_rss_limit_mb=4096",
    "PYTHONPATH": HOME,
}
# The sanitizer's fixed layout of memory needs address randomisation off.
command = ["setarch", "-R", "env", *(f"{name}={value}" for name, value in variables.items())]
done = subprocess.run([*command, python, "-m", "stress.races.work"], cwd=ROOT, timeout=700)
raise SystemExit(builds.count_reports(HOME) > 0 or done.returncode != 0)
