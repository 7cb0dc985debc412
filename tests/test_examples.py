"""Every example runs small, and passes its own checks."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent.parent / "examples"
EXAMPLES = sorted(path.name for path in FOLDER.glob("*.py"))


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_passes_its_own_checks(name, tmp_path):
    output, errors = tmp_path / "output", tmp_path / "errors"
    with output.open("w") as stdout, errors.open("w") as stderr:
        process = subprocess.Popen(
            [sys.executable, FOLDER / name, "--small"],
            cwd=tmp_path,
            env=os.environ | {"PYTHONOPTIMIZE": ""},  # the checks are assertions
            stdout=stdout,
            stderr=stderr,
            process_group=0,
        )
    try:
        status = process.wait(100)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any children that it left
        process.wait()
    assert status == 0, errors.read_text()
    assert "Traceback" not in errors.read_text(), "a child or a thread failed"
    assert "checked" in output.read_text()


def test_the_table_lists_every_example():
    rows = [line for line in (FOLDER / "README.md").read_text().splitlines() if line[:3] == "| ["]
    assert sorted(row[3:].split("]")[0] for row in rows) == EXAMPLES
