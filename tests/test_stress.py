"""A short, seeded version of each run in stress/ that needs no build of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.unsanitized("each job caps its address space, which leaves ASan no room")

ROOT = Path(__file__).parent.parent
WIRES = ("--wires", "shm", "socket", "socket-encrypted")  # those that connect quickly


def run(job, *arguments):
    """Each job checks itself, and caps its own memory."""
    command = [sys.executable, "-m", f"stress.{job}", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_kills_and_stops():
    output = run("kills", "--events", "180", *WIRES)
    assert "kills at work" in output and "stops at work" in output


def test_a_short_soak():
    assert "connector descriptors" in run(
        "soak", "--seconds", "0", "--pause", "0", "--trim", *WIRES
    )


def test_limits():
    assert "times a tenth's cost" in run("limits", "--quick")


def test_mutated_inputs():
    assert "frames: " in run("fuzz.blind", "--inputs", "500")


def test_kills_and_stops_in_groups():
    assert " kills" in run("groups", "--events", "25", "--shared-machine")
