"""The double refuses what libnrt refuses, and reports what libnrt leaves undefined."""

import ctypes
import resource
import signal
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import pytest
from support import doubles
from support.doubles import Double, isolated
from support.neuron_user import User
from support.peers import Child


def allocate(nrt, core=0, size=64):
    handle = c_void_p()
    return nrt.nrt_tensor_allocate(0, core, c_size_t(size), None, byref(handle)), handle


def sizes(*numbers):
    return map(c_size_t, numbers)


@isolated
def test_the_state_and_the_core_are_checked():
    nrt = Double("neuron").library
    assert (allocate(nrt)[0], nrt.nrt_init(0, b"", b""), nrt.nrt_init(1, b"", b"")) == (13, 2, 0)
    (_, first), (_, second) = allocate(nrt, 0), allocate(nrt, 1)
    assert allocate(nrt, 2)[0] == nrt.nrt_tensor_copy(first, None, second, *sizes(0, 8)) == 2
    nrt.nrt_close()
    assert allocate(nrt)[0] == 14


@pytest.mark.parametrize(
    "misuse",
    [
        lambda nrt, handle: nrt.nrt_tensor_free(handle),
        lambda nrt, handle: [nrt.nrt_tensor_free(byref(handle)) for _ in range(2)],
        lambda nrt, handle: nrt.nrt_tensor_write(handle, bytes(64), *sizes(1, 64)),
        lambda nrt, handle: nrt.nrt_tensor_copy(handle, None, handle, *sizes(4, 8)),
        lambda nrt, handle: nrt.nrt_memcpy_to_device(handle, b"x", c_size_t(1)),
        lambda nrt, handle: nrt.nrt_init(1, b"", b""),
        lambda nrt, handle: allocate(nrt, size=0),
    ],
)
@isolated
def test_misuse_is_a_violation(misuse):
    double = Double("neuron")
    doubles.loaded.remove(double)
    assert double.library.nrt_init(1, b"", b"") == 0
    misuse(double.library, allocate(double.library)[1])
    assert double.count("violations") == 1


@isolated
def test_memory_is_junk_costs_nothing_untouched_and_faults():
    Double("neuron")
    user, before = User(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    address = user.allocate(1 << 30)
    user.write(address + (1 << 29), b"used")
    assert user.read(address + (1 << 29), 6) == b"used\xa5\xa5"
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 16 << 10
    assert address > 1 << 32

    def touch():
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(address, 1)

    Child(touch).finish(-signal.SIGSEGV)


@isolated
def test_the_first_form_of_export_takes_only_a_start():
    nrt = Double("neuron", "neuron-dmabuf-v1").library
    assert not hasattr(nrt, "nrt_get_dmabuf_fd_v2")
    assert (
        nrt.nrt_get_dmabuf_fd(c_uint64(User().allocate(64) + 1), c_uint64(1), byref(c_int())) == 2
    )
