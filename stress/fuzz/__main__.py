"""Runs libFuzzer on each target, in the build with sanitizers and coverage counters."""

import argparse
import re
import subprocess

from stress import ROOT, builds
from stress.fuzz import TARGETS

HOME = ROOT / "build/fuzz"


def fuzz(name, seconds, seed, python, variables):
    """True if nothing failed and the coverage grew."""
    log = HOME / f"{name}.log"
    flags = {
        "max_total_time": seconds,
        "seed": seed,
        "timeout": 30,
        "rss_limit_mb": 2048,
        "malloc_limit_mb": 2100,  # an offer may announce a table of 2,047 MiB
        "max_len": 2048,
        "print_funcs": 0,
        "artifact_prefix": f"{HOME}/{name}-",
    }
    command = [python, "-m", "stress.fuzz.engine", name]
    command += [f"-{flag}={value}" for flag, value in flags.items()]
    with log.open("w") as output:
        done = subprocess.run(
            command, cwd=ROOT, env=variables, stderr=output, timeout=seconds + 300
        )
    text = log.read_text(errors="replace")
    steps = re.findall(r"^#(\d+)\s+\w+\s+cov: (\d+)", text, re.MULTILINE) or [(0, 0)]
    (_, first), (inputs, last) = map(int, steps[0]), map(int, steps[-1])
    verdict = f"FAILED, see {log}" if done.returncode else "no failure"
    print(f"{name}: {inputs:,} inputs, from {first:,} edges to {last:,}; {verdict}", flush=True)
    return not done.returncode and last > first


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--seconds", type=int, default=120, help="for each target")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    reports = HOME / "reports"
    python, variables = builds.with_address_sanitizer(reports, with_fuzzer=True)
    passed = [
        fuzz(name, arguments.seconds, arguments.seed, python, variables)
        for name in arguments.targets
    ]
    raise SystemExit(builds.count_reports(reports) > 0 or not all(passed))


main()
