"""Runs each test of this folder on every transport, CMA setting and kind of fault."""

from pathlib import Path

import pytest
from support import fabric
from support.payloads import MEDIUM, TINY
from support.peers import Wire

SETTINGS = {
    "shm": {},
    "shm-get": {"cma": "get"},
    "shm-put": {"cma": "put"},
    "shm-off": {"cma": "off"},
    "shm-get-faults": {"cma": "get", "faults": "cma_err=1:3:5,ring_full=1:4:7"},
    "shm-put-faults": {"cma": "put", "faults": "cma_err=1:3:5,ring_full=1:4:7"},
    "shm-no-cma": {"faults": "cma_notavail=1:1", "spin": 0},
    "socket": {},
    "socket-faults": {"faults": "ring_full=1:4:7", "spin": 0},
    "socket-encrypted": {"encrypt": True},
}
# Each differs from another setting in `cma` alone.
ONLY_CMA = ("shm-get", "shm-put", "shm-off", "shm-put-faults")
HERE = Path(__file__).parent


def pytest_generate_tests(metafunc):
    if "wire" in metafunc.fixturenames:
        metafunc.parametrize("wire", [*SETTINGS, *fabric.settings(metafunc.config)], indirect=True)


def pytest_collection_modifyitems(config, items):
    """Leaves out the `cma` settings for eager messages, which never consult them."""

    def is_repeat(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        is_eager = given.get("size") in (TINY, MEDIUM)
        return is_eager and given.get("wire") in ONLY_CMA and item.path.parent == HERE

    items[:] = [item for item in items if not is_repeat(item)]


@pytest.fixture
def wire(request, cleanup):
    if request.param in fabric.SETTINGS:
        return fabric.wire_for(request.param, cleanup)
    return Wire(cleanup, request.param.split("-")[0], **SETTINGS[request.param])
