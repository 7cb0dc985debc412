"""The double is strict: it refuses or reports what the real runtime leaves undefined."""

import ctypes
import os
import signal
from ctypes import byref, c_int64, c_long, c_uint64, c_void_p

import pytest
from support.doubles import Double, isolated
from support.peers import Child
from support.rocm_user import User

from pinwire._devices.rocm import hsa
from pinwire._devices.rocm.agents import Agents


class Rig:
    def __init__(self, **switches):
        self.double, self.agents, self.user = Double("rocm", **switches), Agents(), User()
        self.hsa, self.gpu, self.cpu = (
            self.agents.hsa,
            self.agents.gpus[0].agent,
            self.agents.cpus[0],
        )
        self.memory, self.host = self.user.allocate(64), ctypes.create_string_buffer(64)
        self.signal = self.hsa.get("hsa_amd_signal_create", c_uint64, 1, 0, None, 0)

    def status(self, name, *args):
        return self.hsa.functions[name](*args)

    def lock(self, length=64):
        return self.hsa.get("hsa_amd_memory_lock", c_void_p, self.host, length, None, 0)

    def upload(self, source, size=8):
        arguments = self.memory, self.gpu, source, self.cpu, size, 0, None, self.signal
        return self.status("hsa_amd_memory_async_copy", *arguments)

    def wait(self):
        return self.status("hsa_signal_wait_scacquire", self.signal, 2, c_int64(1), 1, 0)

    def export(self, offset=0, length=64):
        return self.status("hsa_amd_ipc_memory_create", self.memory + offset, length, self.host)


MISUSES = {
    "unpinned host memory": lambda rig: rig.upload(rig.host),
    "a pin's host address": lambda rig: (rig.lock(), rig.upload(rig.host)),
    "an overrun": lambda rig: rig.status("hsa_memory_copy", rig.host, rig.memory + 1, 64),
    "a shared signal": lambda rig: (rig.upload(rig.lock()), rig.upload(rig.lock())),
    "a free under a copy": lambda rig: (rig.upload(rig.lock()), rig.user.free(rig.memory)),
    "a wrong unlock": lambda rig: rig.status("hsa_amd_memory_unlock", rig.host),
    "an ambiguous unlock": lambda rig: (
        rig.lock(8),
        rig.lock(9),
        rig.status("hsa_amd_memory_unlock", rig.host),
    ),
    "a second export": lambda rig: (rig.export(), rig.export()),
    "an endless wait": lambda rig: (rig.upload(rig.lock(), 0), rig.wait()),
}


@pytest.mark.parametrize("misuse", MISUSES)
@isolated
def test_reports(misuse):
    rig = Rig()
    MISUSES[misuse](rig)
    assert rig.double.count("violations") == 1
    rig.double.library.double_add(b"violations", c_long(-1))


@isolated
def test_refuses_calls_before_init_and_after_a_fork():
    double = Double("rocm")
    assert double.library.hsa_shut_down() == 0x100B
    rig = Rig()

    def child():
        info = hsa.PointerInfo(size=8, type=9, sizeInBytes=77)
        assert rig.status("hsa_init") == 0 and rig.export() == hsa.STATUS_ERROR
        assert rig.status("hsa_amd_pointer_info", rig.memory, byref(info), None, None, None) == 0
        assert (info.type, info.sizeInBytes) == (0, 77)

    Child(child).finish()


@isolated
def test_device_memory_starts_as_junk_and_faults_on_the_cpu():
    rig = Rig()
    assert rig.memory > 1 << 32 and rig.user.read(rig.memory, 64) == b"\xa5" * 64

    def child():
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        ctypes.string_at(rig.memory, 1)

    Child(child).finish(-signal.SIGSEGV)


@isolated
def test_a_copy_reads_its_source_late_and_a_wait_ends_early():
    rig = Rig()
    assert rig.upload(rig.lock(), 4) == 0
    rig.host.value = b"late"
    assert (rig.wait(), rig.wait(), rig.user.read(rig.memory, 4)) == (1, 0, b"late")


@isolated
def test_an_export_takes_a_whole_allocation_and_not_back():
    rig = Rig()
    assert (rig.export(1, 63), rig.export(0, 63), rig.export()) == (0x1001, 0x1001, 0)
    assert rig.status("hsa_amd_ipc_memory_attach", rig.host, 64, 0, None, byref(c_void_p()))


@isolated
def test_many_and_large_allocations_are_cheap():
    rig = Rig()
    addresses = [rig.user.allocate(8) for _ in range(20_000)]
    for address in addresses:
        rig.user.free(address)
    rig.user.write(rig.user.allocate(1 << 30) + (1 << 29), b"middle")
    memory_file = ctypes.c_int.in_dll(rig.double.library, "memory_file").value
    assert os.fstat(memory_file).st_blocks * 512 < 8 << 20
