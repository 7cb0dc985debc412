"""The double is as strict as the driver may be, or the other tests would prove nothing."""

import ctypes
import mmap
import resource
import signal

import numpy as np
import pytest
from cuda.bindings import driver as cu
from support import doubles
from support.cuda_user import User, ok
from support.doubles import Double, isolated
from support.peers import Child

MIB, PAGE = 1 << 20, mmap.PAGESIZE
ATTRIBUTE = cu.CUpointer_attribute


def start(**switches):
    double, user = Double("cuda", **switches), User()
    ok(cu.cuCtxSetCurrent(user.context))
    return double, user


def refused(status, call, *arguments):
    with pytest.raises(RuntimeError, match=status):
        call(*arguments)


def expect_violations(double, count):
    assert double.count("violations") == count
    doubles.loaded.clear()


@isolated
def test_calls_need_a_start_a_context_and_the_same_process():
    double = Double("cuda")
    assert cu.cuDeviceGetCount()[0] == 3
    user = User()
    assert cu.cuMemAlloc(1)[0] == cu.cuDevicePrimaryCtxRelease(1)[0] == 201
    Child(refused, "NOT_INITIALIZED", User).finish()
    refused("INVALID_VALUE", user.allocate, 0)
    assert double.library.cuMemAlloc(None, 1)
    expect_violations(double, 1)


@isolated
def test_memory_is_junk_packed_reused_and_out_of_the_cpus_reach():
    _, user = start()
    first, second = user.allocate(8), user.allocate(8)
    assert first > 1 << 32 and second == first + 512
    user.write(first, bytes(8))
    user.free(first)
    assert user.allocate(8) == first and user.read(first, 8) == b"\xa5" * 8

    def touch():
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(first, 1)

    Child(touch).finish(-signal.SIGSEGV)


@isolated
def test_untouched_memory_costs_nothing():
    _, user = start()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    address = user.allocate(5 << 30)
    user.write(address + (5 << 30) - 2, b"ab")
    assert user.read(address + (5 << 30) - 3, 3) == b"\xa5ab"
    user.free(address)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 20_000


@isolated
def test_work_is_deferred_and_only_blocking_streams_are_ordered():
    _, user = start()
    first, second = user.allocate(1), user.allocate(1)
    user.write(first, b"a")
    ok(cu.cuMemcpyDtoD(second, first, 1))
    user.write(first, b"b")
    ok(cu.cuMemcpyHtoD(first, source := bytearray(b"c"), 1))
    source[0] = 0
    assert (user.read(first, 1), user.read(second, 1)) == (b"b", b"\xa5")
    assert (user.read_on(first, 1, 2), user.read(second, 1)) == (b"c", b"b")
    user.fill_later(first, 1, 1, stream := user.new_stream())
    assert user.read_on(first, 1, 0) == b"c"
    ok(cu.cuEventRecord(event := ok(cu.cuEventCreate(2)), stream))
    assert cu.cuEventQuery(event)[0] == 600
    ok(cu.cuStreamWaitEvent(0, event, 0))
    assert user.read_on(first, 1, 0) == b"\1"


@isolated
def test_freeing_under_queued_work_is_a_violation_and_sticks():
    double, user = start()
    user.fill_later(address := user.allocate(1), 1, 1, 0)
    user.free(address)
    assert cu.cuCtxSynchronize()[0] == cu.cuMemAlloc(1)[0] == 700
    expect_violations(double, 1)


@isolated
def test_pointer_queries():
    double, user = start()
    kind = ATTRIBUTE.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    assert cu.cuPointerGetAttribute(kind, 4096)[0] == 1
    assert ok(cu.cuPointerGetAttributes(1, [kind], 4096)) == [0]
    slot, address = ctypes.c_uint64(2**64 - 1), user.allocate_vmm(4 * MIB, 2 * MIB)
    double.library.cuPointerGetAttribute(ctypes.byref(slot), int(kind), ctypes.c_uint64(address))
    assert slot.value == 0xFFFFFFFF_00000002
    assert (
        ok(cu.cuPointerGetAttribute(ATTRIBUTE.CU_POINTER_ATTRIBUTE_RANGE_SIZE, address)) == 4 * MIB
    )
    assert ok(cu.cuMemGetAddressRange(address))[1] == 2 * MIB


@isolated
def test_pins():
    double, user = start(watch_pins=1)
    memory = mmap.mmap(-1, 2 * PAGE)
    host, device = np.frombuffer(memory, np.uint8).ctypes.data, user.allocate(99)
    user.pin(host, 10)
    user.pin(host + 10, 10)
    assert cu.cuMemHostRegister(host + 19, 10, 0)[0] == 712
    assert (cu.cuMemHostUnregister(host + 1)[0], cu.cuMemHostUnregister(host + 20)[0]) == (1, 713)
    assert cu.cuMemcpyHtoD(device, host, 11)[0] == cu.cuMemcpyHtoD(device, host + 10, 11)[0] == 1
    ok(cu.cuMemcpyHtoD(device, host, 10))
    assert double.count("violations") == 0
    fixed = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10
    ctypes.CDLL(None).mmap(ctypes.c_void_p(host), ctypes.c_size_t(PAGE), 3, fixed, -1, None)
    ok(cu.cuMemcpyHtoD(device, host, 10))
    expect_violations(double, 1)


@isolated
def test_chunks_need_access_and_are_unmapped_whole():
    _, user = start()
    address = user.allocate_vmm(1, 4 * MIB, shareable=False)
    refused("INVALID_VALUE", User(1).read, address, 1)
    assert cu.cuMemUnmap(address, 2 * MIB)[0] == cu.cuMemAddressFree(address, 4 * MIB)[0] == 1
    handle = ok(cu.cuMemRetainAllocationHandle(address))
    assert cu.cuMemExportToShareableHandle(handle, cu.CUmemAllocationHandleType(1), 0)[0] == 1
    ok(cu.cuMemUnmap(address, 4 * MIB))
    ok(cu.cuMemMap(address, 4 * MIB, 0, handle, 0))
    refused("INVALID_VALUE", user.read, address, 1)


@isolated
def test_ipc(new_peer):
    peer = new_peer()
    double, user = start()
    for address in (
        user.allocate_managed(1),
        user.allocate_pooled(1),
        user.allocate_vmm(1, 2 * MIB),
    ):
        assert cu.cuIpcGetMemHandle(address)[0] == 1
    refused("CONTEXT", user.ipc_open, user.ipc_handle(user.allocate(1)))
    peer.write(theirs := peer.allocate(3), b"abc")
    mapped = user.ipc_open(handle := peer.ipc_handle(theirs + 1))
    assert user.ipc_open(handle) == mapped != theirs
    user.ipc_close(mapped)
    assert user.read(mapped, 3) == b"abc"
    double.set(no_reopen=1)
    refused("ALREADY_MAPPED", user.ipc_open, handle)
    peer.free(theirs)
    double.set(allow_stale_reads=1, open_over_stale=1)
    assert user.read(mapped, 3) != b"abc" and double.count("violations") == 0
    assert user.ipc_open(peer.ipc_handle(peer.allocate(3))) != mapped
    double.set(allow_stale_reads=0)
    user.read(mapped, 3)
    expect_violations(double, 1)
    peer.end()
