"""What each kind of key asks of `fi_mr_regattr`, as the 2.x headers have it."""

import ctypes
import subprocess
from pathlib import Path

import pytest

from pinwire._transport.fabric.mr import MrAttributes
from pinwire.memory import DmaBuf, Span

HEADERS = Path(__file__).resolve().parents[4] / "build/libfabric/headers/usr/include"


@pytest.fixture(scope="module")
def describe(tmp_path_factory):
    library = tmp_path_factory.mktemp("fabric") / "describe.so"
    source = Path(__file__).with_name("describe.c")
    command = ["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-I", HEADERS, source, "-o", library]
    subprocess.run(command, check=True, timeout=60)
    call = ctypes.CDLL(library).describe
    call.argtypes, call.restype = (ctypes.c_void_p, ctypes.c_uint64), ctypes.c_char_p
    return lambda request: call(request.attr, request.flags).decode()


@pytest.mark.parametrize(("shown", "access"), [(True, "remote-read"), (False, "read")])
@pytest.mark.parametrize(
    ("kind", "number", "memory"),
    [
        ("cpu", 0, "system"),
        ("cuda", 3, "cuda"),
        ("rocm", 1, "rocr"),
        ("neuron", 2, "neuron"),
    ],
)
def test_a_span_is_an_iovec(describe, shown, access, kind, number, memory):
    request = MrAttributes(Span(0x7000_0000_1000, 2**32 + 4096), shown, kind, number)
    expected = f"iovec 0x700000001000 4294971392, {access}, {memory} {number}, rest 0"
    assert describe(request) == expected


def test_a_dmabuf_has_its_flag_and_its_own_structure(describe):
    request = MrAttributes(DmaBuf(9, 4096, 2**33, 0x7000_0000_0000), True, "cuda", 1)
    assert describe(request) == (
        "dmabuf 9 4096 8589934592 0x700000000000, remote-read, cuda 1, rest 0"
    )
