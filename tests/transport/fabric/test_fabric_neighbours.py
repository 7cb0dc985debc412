"""pinwire and another user of libfabric in one process do not change each other's settings."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import fabric
from support.peers import PATIENCE


def run(order, provider):
    """Returns what the neighbour saw, and the variables that libfabric read for each user."""
    here = Path(__file__)
    helper = fabric.HELPERS / "neighbour.so"
    done = subprocess.run(
        [sys.executable, here.with_name("neighbour.py"), order, provider, helper],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env=os.environ | {"FI_LOG_LEVEL": "info", "PYTHONPATH": str(here.parents[2])},
    )
    assert done.returncode == 0, done.stderr[-2000:]
    logs = dict(part.split("\n", 1) for part in done.stderr.split("starting ")[1:])
    read = {user: set(re.findall(r"read \w+ var (\w+)=", log)) for user, log in logs.items()}
    return done.stdout, read


@pytest.mark.parametrize("order", ["pinwire libfabric", "libfabric pinwire"])
def test_each_has_its_own_settings_whichever_starts_first(native, order):
    provider = native.options["provider"]
    alone, beside = run("libfabric", provider), run(order, provider)
    assert beside[0] == alone[0] == f"cached: {provider == 'verbs':d}\n"
    assert beside[1]["libfabric"] == alone[1]["libfabric"]
    assert "mr_cache_max_count" in beside[1]["pinwire"] - beside[1]["libfabric"]
