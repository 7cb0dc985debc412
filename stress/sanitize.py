"""Runs the tests under AddressSanitizer and UndefinedBehaviorSanitizer. Arguments go to pytest."""

import subprocess
import sys

from stress import ROOT, builds

REPORTS = ROOT / "build/sanitize"
MOST_SECONDS = 7200

# What cannot run under a sanitizer: each test whose source has one of these phrases.
LEFT_OUT = {
    "locked()": "ASan replaces mlock with a function that does nothing",
    "is_locked(": "the same",
    "in_bounded_memory": "ASan's guard zones and quarantine count as growth",
    "and_descriptors_level_off": "the same",
    "from_a_signal_handler_loses_no": "no large receive ends between signals 0.2 ms apart",
}


def tests_left_out():
    for path in sorted(ROOT.glob("tests/**/test_*.py")):
        for source in path.read_text().split("\ndef test_")[1:]:
            if any(phrase in source.partition("\n\n\n")[0] for phrase in LEFT_OUT):
                yield f"{path.relative_to(ROOT)}::test_{source.partition('(')[0]}"


def main():
    python, variables = builds.with_address_sanitizer(REPORTS)
    variables["ASAN_OPTIONS"] += ":hard_rss_limit_mb=12000"
    command = [python, "-m", "pytest", "-o", "timeout=600", *sys.argv[1:]]
    command += [f"--deselect={test}" for test in tests_left_out()]
    command += ["--ignore=tests/test_stress.py"]  # its cap on address space leaves ASan no room
    done = subprocess.run(command, cwd=ROOT, env=variables, timeout=MOST_SECONDS)
    raise SystemExit(builds.count_reports(REPORTS) > 0 or done.returncode != 0)


if __name__ == "__main__":
    main()
