"""Runs the tests under AddressSanitizer and UndefinedBehaviorSanitizer. Arguments go to pytest."""

import subprocess
import sys

from stress import ROOT, builds

REPORTS = ROOT / "build/sanitize"
MOST_SECONDS = 7200

# What cannot run under a sanitizer, and why.
LEFT_OUT = {}


def main():
    python, variables = builds.with_address_sanitizer(REPORTS)
    variables["ASAN_OPTIONS"] += ":hard_rss_limit_mb=12000"
    command = [python, "-m", "pytest", "-o", "timeout=600", *sys.argv[1:]]
    command += [f"--deselect=tests/{test}" for tests in LEFT_OUT.values() for test in tests]
    done = subprocess.run(command, cwd=ROOT, env=variables, timeout=MOST_SECONDS)
    raise SystemExit(builds.count_reports(REPORTS) > 0 or done.returncode != 0)


if __name__ == "__main__":
    main()
