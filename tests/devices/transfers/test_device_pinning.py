"""Shared host arrays, which a GPU copies to and from where they lie."""

import gc
import mmap

import numpy as np
import pytest
from support import gear
from support.gear import counting, double, holds, meet, need, on_doubles, tensor, user_of
from support.peers import PATIENCE, eventually
from support.stage import MIB, pattern

import pinwire
from pinwire._memory.host.allocation import trim

SIZE = 6 * MIB + 5
PIN = {"cuda:0": "cuMemHostRegister_v2", "rocm:0": "hsa_amd_memory_lock"}
only_cuda = pytest.mark.parametrize("gpu", ["cuda:0"], indirect=True)


@pytest.fixture(params=gear.GPUS)
def gpu(request):
    need(request.param)
    return request.param


def shared_copy(data):
    array = pinwire.empty(data.shape, data.dtype)
    array[...] = data
    return array


def prepare(conn, target):
    """Makes the connection pin its bounce buffer, so that later pins are those of arrays."""
    assert conn.irecv_into(target, tag=98).cancel()


def test_uploads_from_a_shared_array_pin_it_once(duet, gpu):
    def sender(conn):
        source = pinwire.empty(SIZE, "u1")
        for seed in range(3):
            source[:] = pattern(SIZE, seed)
            conn.send(source)

    def receiver(conn):
        target = tensor(np.zeros(SIZE, np.uint8), gpu)
        prepare(conn, target)
        for seed in range(3):
            with counting("in_place", PIN[gpu], device=gpu) as counts:
                assert conn.recv_into(target).path == "mapped"
            assert gear.ON_HARDWARE or counts == [SIZE, seed == 0]
            assert holds(target, pattern(SIZE, seed))

    duet(sender, receiver)


@pytest.mark.parametrize("shared", [False, True])
def test_a_receiver_that_uses_the_gpu_downloads_by_itself(duet, gpu, shared):
    def sender(conn):
        for seed in range(3):
            conn.send(tensor(pattern(SIZE, seed), gpu))

    def receiver(conn):
        user_of(gpu)
        whole = (pinwire.empty if shared else np.empty)(SIZE + 2, "u1")
        for seed in range(3):
            whole[:] = 0
            with counting("in_place", device=gpu) as counts:
                path = conn.recv_into(whole[1:-1]).path
            assert path == ("device-ipc" if seed else "bounce")
            assert gear.ON_HARDWARE or counts == [SIZE * shared * bool(seed)]
            assert holds(whole, np.pad(pattern(SIZE, seed), 1))

    duet(sender, receiver)


@on_doubles
@only_cuda
def test_a_receiver_that_does_not_use_the_gpu_gets_no_context(duet, gpu):
    def sender(conn):
        for _ in range(3):
            conn.send(tensor(pattern(SIZE), gpu))

    def receiver(conn):
        target = pinwire.empty(SIZE, "u1")
        for _ in range(3):
            assert conn.recv_into(target).path == "bounce"
        assert holds(target, pattern(SIZE))
        assert not double(gpu).count("cuDevicePrimaryCtxRetain")

    duet(sender, receiver)


def test_pages_that_were_given_back_are_pinned_anew(duet, gpu):
    def sender(conn):
        for seed in range(4):
            source = shared_copy(pattern(SIZE, seed))
            conn.send(source)
            meet(conn)
            del source
            trim()

    def receiver(conn):
        target = tensor(np.zeros(SIZE, np.uint8), gpu)
        prepare(conn, target)
        for seed in range(4):
            with counting(PIN[gpu], device=gpu) as pins:
                conn.recv_into(target)
            assert gear.ON_HARDWARE or pins == [1]
            assert holds(target, pattern(SIZE, seed))
            meet(conn)

    duet(sender, receiver)


@only_cuda
def test_the_application_can_still_pin_and_copy_its_shared_array(looped, gpu):
    @looped
    def _(carry):
        user, array = user_of(gpu), shared_copy(pattern(SIZE))
        target = tensor(np.zeros(SIZE, np.uint8), gpu)
        carry(array, target)
        user.pin(array.ctypes.data, SIZE)
        array[:] = pattern(SIZE, 1)
        carry(array, target)
        user.unpin(array.ctypes.data)
        assert holds(target, pattern(SIZE, 1))


@on_doubles
def test_a_refused_pin_is_not_tried_again_and_pins_go_with_the_sender(duet, gpu):
    def sender(conn):
        refused, pinned = shared_copy(pattern(SIZE)), shared_copy(pattern(SIZE, 1))
        for array in (refused, refused, pinned):
            conn.send(array)

    def receiver(conn):
        target = tensor(np.zeros(SIZE, np.uint8), gpu)
        before = gear.holdings(gpu)["pins"]
        prepare(conn, target)
        tried = double(gpu).count(PIN[gpu])
        double(gpu).fail(PIN[gpu], 2)
        for seed in (0, 0, 1):
            conn.recv_into(target)
            assert holds(target, pattern(SIZE, seed))
        assert double(gpu).count(PIN[gpu]) == tried + 2
        conn.close()
        gc.collect()
        assert eventually(lambda: gear.holdings(gpu)["pins"] == before, PATIENCE)

    duet(sender, receiver)


def test_a_domain_pins_host_memory_and_copies_both_ways(solo, gpu):
    @solo
    def _():
        host = np.frombuffer(mmap.mmap(-1, SIZE), np.uint8)
        with pinwire.memory.open_domain(gpu) as domain, domain.register(host):
            domain.copy(host, tensor(pattern(SIZE), gpu))
            assert holds(host, pattern(SIZE))
            memory = domain.allocate(SIZE)
            domain.copy(memory, host)
            assert holds(memory, pattern(SIZE))
