"""Runs the tests under AddressSanitizer and UndefinedBehaviorSanitizer. Arguments go to pytest."""

import subprocess
import sys

from stress import ROOT, builds

REPORTS = ROOT / "build/sanitize"
MOST_SECONDS = 7200


def main():
    python, variables = builds.with_address_sanitizer(REPORTS)
    mlock = python.parents[1] / "mlock.so"
    builds.run("gcc", "-shared", "-fPIC", "stress/mlock.c", "-o", mlock)
    variables["LD_PRELOAD"] = f"{mlock}:{variables['LD_PRELOAD']}"
    variables["ASAN_OPTIONS"] += ":verify_asan_link_order=0:hard_rss_limit_mb=12000"
    command = [python, "-m", "pytest", "-o", "timeout=480", "-m", "not unsanitized"]
    command += ["--ignore=tests/dask_comm"]  # importing Dask changes how exceptions are pickled
    command += ["--numprocesses=3", "--dist=worksteal", *sys.argv[1:]]
    done = subprocess.run(command, cwd=ROOT, env=variables, timeout=MOST_SECONDS)
    raise SystemExit(builds.count_reports(REPORTS) > 0 or done.returncode != 0)


if __name__ == "__main__":
    main()
