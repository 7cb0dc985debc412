"""Transfers beside the user's own work on a GPU: busy streams, graph captures, other contexts."""

import asyncio
import functools
import gc
import os
import signal
import threading
import time

import numpy as np
import pytest
from support.gear import (
    GPUS,
    LARGE,
    ON_HARDWARE,
    SMALL,
    double,
    holds,
    ipc,
    kind_of,
    meet,
    need,
    on_doubles,
    tensor,
    user_of,
)
from support.peers import PATIENCE, eventually
from support.producers import DEFAULT_STREAMS, Interface, Producer
from support.stage import MIB, Flag, pattern, within

import pinwire

only_cuda = pytest.mark.parametrize("gpu", ["cuda:0"], indirect=True)
both_sizes = pytest.mark.parametrize("size", [SMALL, LARGE])


@pytest.fixture(params=GPUS[:1] if ON_HARDWARE else GPUS)  # only a double's HIP streams can be held
def gpu(request):
    need(request.param)
    return request.param


class Buffer:
    """The user's memory, with a stream of its own. `array` is what is given to pinwire.

    With `version=2` the array names no stream, so that all of them have to be waited for.
    """

    def __init__(self, gpu, size, user=None, version=3):
        self.user = user or user_of(gpu)
        self.size, self.stream = size, self.user.new_stream()
        if gpu == "rocm:0" and version == 2:
            self.array = pinwire.empty(size, "u1", device=gpu)
            self.address = self.array.address
        elif gpu == "rocm:0":
            self.address = self.user.allocate(size)
            pending = functools.partial(self.user.order, self.stream)
            self.array = Producer(gpu, self.address, size, pending=pending)
        else:
            self.address = self.user.allocate(size)
            self.array = Interface(self.address, size, stream=self.stream, version=version)
        self.user.write(self.address, bytes(size))

    def held(self):
        return self.user.holding(self.stream)

    def fill_later(self, byte):
        self.user.fill_later(self.address, byte, self.size, self.stream)

    def read(self):
        return np.frombuffer(self.user.read_on(self.address, self.size, self.stream), np.uint8)


@both_sizes
def test_isend_returns_at_once_and_keeps_its_turn(duet, gpu, size):
    received = Flag()

    def sender(conn):
        source = Buffer(gpu, size)
        with source.held():
            source.fill_later(7)
            with within(5):
                requests = [
                    conn.isend(source.array),
                    conn.isend("second"),
                    conn.isend(np.arange(3)),
                ]
            time.sleep(0.05)
            assert not any(request.done() for request in requests)
        received.wait()  # without another call

    def receiver(conn):
        assert holds(conn.recv(device="cpu"), np.full(size, 7, np.uint8))
        assert conn.recv() == "second"
        assert holds(conn.recv(), np.arange(3))
        received.set()

    duet(sender, receiver)


@both_sizes
def test_irecv_into_returns_at_once_and_lands_after_the_queued_work(duet, gpu, size):
    def sender(conn):
        pinwire.wait_all([conn.isend(pattern(size)), conn.isend("second")], PATIENCE)

    def receiver(conn):
        target = Buffer(gpu, size)
        with target.held():
            target.fill_later(7)
            with within(5):
                request = conn.irecv_into(target.array)
            assert conn.recv(timeout=PATIENCE) == "second"
            assert not request.done()
        request.wait(PATIENCE)
        assert holds(target.read(), pattern(size))

    duet(sender, receiver)


@both_sizes
def test_an_operation_behind_a_busy_stream_can_be_cancelled(duet, gpu, size):
    def first(conn):
        array = Buffer(gpu, size)
        with array.held():
            array.fill_later(7)
            doomed, following = conn.isend(array.array), conn.isend("following")
            assert doomed.cancel()
            following.wait(PATIENCE)
            assert conn.probe(timeout=PATIENCE)
            assert conn.irecv_into(array.array).cancel()
        assert holds(conn.recv(), pattern(size))
        assert holds(array.read(), np.full(size, 7, np.uint8))

    def second(conn):
        assert conn.recv() == "following"
        conn.send(pattern(size))

    duet(first, second)


@both_sizes
def test_close_delivers_a_send_that_waits_for_its_stream(duet, gpu, size):
    def sender(conn):
        source = Buffer(gpu, size)
        hold = source.held()
        hold.__enter__()
        source.fill_later(7)
        conn.isend(source.array)
        threading.Timer(0.2, hold.__exit__, (None,) * 3).start()
        conn.close()

    def receiver(conn):
        assert holds(conn.recv(device="cpu"), np.full(size, 7, np.uint8))

    duet(sender, receiver)


def test_operations_behind_a_busy_stream_end_when_the_peer_dies(duet, gpu):
    posted = Flag()

    def survivor(conn):
        array = Buffer(gpu, LARGE)
        with array.held():
            array.fill_later(7)
            assert conn.probe(timeout=PATIENCE)
            requests = conn.isend(array.array), conn.irecv_into(array.array)
            posted.set()
            with within(10), pytest.raises(pinwire.PeerLostError):
                requests[0].wait(PATIENCE)
        with pytest.raises(pinwire.PeerLostError):
            requests[1].wait(PATIENCE)
        conn._abort()

    def victim(conn):
        conn.isend(pattern(LARGE))
        posted.wait()
        os._exit(3)

    duet(survivor, victim, exits=(0, 3))


@both_sizes
@pytest.mark.parametrize("version", [2, 3])  # the older names no stream, so all are waited for
def test_a_timeout_or_ctrl_c_ends_a_wait_behind_a_busy_stream(duet, gpu, size, version):
    def first(conn):
        array = Buffer(gpu, size, version=version)
        assert conn.probe(timeout=PATIENCE)
        with array.held():
            array.fill_later(7)
            for call in (conn.send, conn.recv_into):
                with within(5), pytest.raises(TimeoutError):
                    call(array.array, timeout=0.05)
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                with within(5), pytest.raises(KeyboardInterrupt):
                    call(array.array)
        conn.recv_into(array.array)
        assert holds(array.read(), pattern(size))
        conn.send("the only one")

    def second(conn):
        conn.send(pattern(size))
        assert conn.recv() == "the only one"

    duet(first, second)


@both_sizes
def test_an_event_loop_runs_while_a_stream_is_busy(solo, gpu, size):
    async def main():
        near, far = pinwire.aio.pair()
        source, target = Buffer(gpu, size), Buffer(gpu, size)
        async with near, far:
            with source.held():
                source.fill_later(7)
                target.fill_later(9)
                both = asyncio.gather(near.send(source.array), far.recv_into(target.array))
                with within(5):
                    await asyncio.sleep(0.05)
                assert not both.done()
            await asyncio.wait_for(both, PATIENCE)
        assert holds(target.read(), np.full(size, 7, np.uint8))

    solo(lambda: asyncio.run(main()))


@both_sizes
def test_window_accesses_return_at_once_and_follow_their_streams(duet, gpu, size):
    def owner(conn):
        array = Buffer(gpu, size)
        with conn.expose(array.array, writable=True) as window:
            conn.send(window.key)
            meet(conn)
        assert holds(array.read(), np.full(size, 7, np.uint8))

    def visitor(conn):
        remote, local = conn.open_window(conn.recv()), Buffer(gpu, size)
        for start, byte in ((remote.iwrite, 7), (remote.iread, 9)):
            with local.held():
                local.fill_later(byte)
                with within(5):
                    request = start(local.array)
                time.sleep(0.05)
                assert not request.done()
            request.wait(PATIENCE)
        assert holds(local.read(), np.full(size, 7, np.uint8))
        meet(conn)

    duet(owner, visitor)


@both_sizes
def test_posted_operations_do_not_spoil_a_graph_capture(duet, gpu, size):
    capturing = Flag()

    def server(conn):
        user = user_of(gpu)
        target, exposed, stream = (
            Buffer(gpu, size, user),
            Buffer(gpu, size, user),
            user.new_stream(),
        )
        garbage = pinwire.empty(4 * MIB, "u1", device=gpu)
        with conn.expose(exposed.array, writable=True) as window:
            conn.send(window.key)
            requests = [conn.irecv_into(target.array), conn.irecv(device=gpu)]
            with user.capturing(stream):
                capturing.set()
                del garbage
                pinwire.wait_all(requests, PATIENCE)
                meet(conn)
        for array in (target.read(), exposed.read(), requests[1].wait()):
            assert holds(array, pattern(size))

    def client(conn):
        source, remote = tensor(pattern(size), gpu), conn.open_window(conn.recv())
        capturing.wait()
        conn.send(source)
        conn.send(source)
        remote.write(source)
        meet(conn)

    duet(server, client)


@only_cuda
def test_an_array_of_a_stream_that_is_being_captured_is_refused_without_harm(looped, gpu):
    @looped
    def _(carry):
        array = Buffer(gpu, SMALL)
        with array.user.capturing(array.stream), pytest.raises(pinwire.PinwireError) as caught:
            carry(array.array)
        assert "captur" in str(caught.value).lower()
        assert holds(carry(array.array), np.zeros(SMALL, np.uint8))


def test_unmapping_behind_a_busy_device_holds_up_no_connection(duet, gpu):
    busy = Flag()

    def sender(conn):
        source = tensor(pattern(4 * MIB), gpu)
        conn.send(source)
        busy.wait()
        del source
        gc.collect()
        assert conn.recv() == "unmapped"
        conn.send(pattern(MIB), timeout=10)

    def receiver(conn):
        target, landing = Buffer(gpu, 4 * MIB), np.zeros(MIB, np.uint8)
        conn.recv_into(target.array)
        with target.user.holding(DEFAULT_STREAMS[kind_of(gpu)]):
            target.user.fill_later(target.address, 7, 1, DEFAULT_STREAMS[kind_of(gpu)])
            busy.set()
            with within(10):
                assert eventually(lambda: not ipc(conn, "entries"), 10)
                conn.send("unmapped")
                conn.recv_into(landing)
        assert holds(landing, pattern(MIB))

    duet(sender, receiver)


@both_sizes
@pytest.mark.parametrize("version", [2, 3])
@only_cuda
def test_arrays_of_a_context_that_is_not_the_primary_one(looped, gpu, size, version):
    @looped
    def _(carry):
        array = Buffer(gpu, size, user_of(gpu, primary=False), version=version)
        hold = array.held()
        hold.__enter__()
        array.fill_later(7)
        threading.Timer(0.2, hold.__exit__, (None,) * 3).start()
        assert holds(carry(array.array, device="cpu"), np.full(size, 7, np.uint8))
        carry(pattern(size), array.array)
        assert holds(array.read(), pattern(size))


@on_doubles
def test_a_failed_event_fails_its_send_alone(duet, gpu):
    def sender(conn):
        source = Buffer(gpu, LARGE)
        with source.held():
            source.fill_later(7)
            request = conn.isend(source.array)
            call = "cuEventQuery" if gpu == "cuda:0" else "hipEventQuery"
            double(gpu).fail(call, 999)
            with pytest.raises(pinwire.PinwireError, match=call):
                request.wait(PATIENCE)
        conn.send("the only one")

    def receiver(conn):
        assert conn.recv() == "the only one"

    duet(sender, receiver)
