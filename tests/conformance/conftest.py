"""Runs each test of this folder on every transport, CMA setting and kind of fault."""

import pytest
from support import fabric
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
}


def pytest_generate_tests(metafunc):
    if "wire" in metafunc.fixturenames:
        metafunc.parametrize("wire", [*SETTINGS, *fabric.settings(metafunc.config)], indirect=True)


@pytest.fixture
def wire(request, cleanup):
    if request.param in fabric.SETTINGS:
        return fabric.wire_for(request.param, cleanup)
    return Wire(cleanup, request.param.split("-")[0], **SETTINGS[request.param])
