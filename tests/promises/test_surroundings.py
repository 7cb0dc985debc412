"""Ordinary surroundings, and one party's trouble, stop nobody else."""

import asyncio
import threading
import time

import numpy as np
import pytest
from support.peers import ANY_PORT, KEY, PATIENCE, eventually, in_thread
from support.stage import Flag, within
from support.values import run_script

import pinwire
from pinwire import aio
from pinwire._wireup import negotiation


@pytest.mark.parametrize("first", ["gevent", "pinwire"])
def test_everything_works_in_a_process_that_gevent_has_patched(first):
    run_script(
        """
        import os, sys
        if sys.argv[1] == "pinwire":
            import pinwire
        from gevent import monkey
        monkey.patch_all()
        import gevent, numpy as np, pinwire
        large = np.arange(200_000)
        places = {"shm": f"shm://gevent-{os.getpid()}", "socket": "tcp://localhost:0"}
        for transport, address in places.items():
            options = {"authkey": "k", "transport": transport}
            with pinwire.listen(address, **options) as listener:
                near, far = pinwire.connect(listener.address, **options), listener.accept(20)
            far.on("echo", lambda value: value)
            assert near.call("echo", large, timeout=20).sum() == large.sum()
            far.on("overlap", str, concurrency=2)
            assert [near.call("overlap", n, timeout=20) for n in range(3)] == ["0", "1", "2"]
            assert pinwire.wait([near, far], 0.05) == []
            gevent.spawn(near.isend, large).get()
            assert far.recv(timeout=20).sum() == large.sum()
            near.close(), far.close()
        near, far = pinwire.pair()
        near.send(pinwire.empty(4), copy=False)
        assert far.recv(timeout=20).shape == (4,)
        """,
        first,
    )


def test_a_python_without_memfd_create_works():
    run_script(
        """
        import fcntl, os
        for module in fcntl, os:
            for name in dir(module):
                if name.startswith(("memfd", "MFD", "pidfd", "F_OFD")) or "SEAL" in name:
                    delattr(module, name)
        import pinwire
        near, far = pinwire.pair()
        near.send(pinwire.empty(4), copy=False)
        assert far.recv().shape == (4,)
        pinwire.listen("tcp://127.0.0.1:0", authkey="key", transport="fabric").close()
        """
    )


def test_a_limit_on_the_size_of_files_is_named():
    run_script(
        """
        import resource, pinwire
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        for make in pinwire.pair, lambda: pinwire.empty(1 << 20):
            try:
                make()
            except (OSError, MemoryError) as error:
                assert "ulimit -f" in str(error), error
            else:
                raise AssertionError
        """
    )


@pytest.mark.parametrize("copy", [True, False])
def test_a_peer_without_room_to_map_an_arena_gets_copies(wire, copy):
    def receive(conn):
        import resource

        from support.stage import status_bytes

        conn.send("ready")
        room = status_bytes("VmSize") + (200 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        conn.send("limited")
        conn.send([int(conn.recv().sum()) for _ in range(2)])

    conn, child = wire.spawn(receive)
    assert [conn.recv(), conn.recv()] == ["ready", "limited"]
    array = pinwire.empty(1 << 30, "u1")[: 1 << 20]
    array[:] = 1
    conn.send(array, copy=copy, timeout=PATIENCE), conn.send(array, copy=copy, timeout=PATIENCE)
    assert conn.recv(timeout=PATIENCE) == [1 << 20] * 2
    child.finish()


def test_a_stopped_caller_delays_nobody_and_gets_the_result_as_it_was(wire):
    result, served = np.ones(1 << 18), Flag()

    def call(conn):
        assert (conn.call("get") == 1).all()

    def get(_):
        child.stop()
        served.set()
        return memoryview(result)  # which cannot be deep-copied

    conn, child = wire.spawn(call)
    near, far = wire.pair()
    far.on("clear", lambda _: result.fill(0))
    conn.on("get", get)
    served.wait()
    with within(0.9):
        near.call("clear")
    child.resume()
    child.finish()


def test_a_reply_that_is_late_is_not_made_twice(wire):
    class Counted:
        pass

    flattened = []
    pinwire.register(Counted, lambda _: flattened.append(1) or np.ones(1 << 18), len)

    def call(conn):
        assert conn.call("get") == 1 << 18

    conn, child = wire.spawn(call)
    conn.on("get", lambda _: child.stop() or Counted())
    assert eventually(lambda: flattened)
    time.sleep(1.2)
    child.resume()
    child.finish()
    assert flattened == [1]


def test_every_loop_that_awaits_one_request_wakes(wire):
    near, far = wire.pair()
    request = far.irecv()

    async def wait():
        return await request

    waiters = [in_thread(lambda: asyncio.run(wait())) for _ in range(3)]
    time.sleep(0.2)
    near.send("once")
    assert [waiter.result(PATIENCE) for waiter in waiters] == ["once"] * 3


def test_many_tasks_that_probe_each_get_their_own_message(wire):
    async def main():
        near, far = map(aio.Connection, wire.pair())
        probes = [asyncio.create_task(far.probe(tag % 40, timeout=PATIENCE)) for tag in range(80)]
        for tag in reversed(range(40)):
            await asyncio.sleep(0)
            await near.send(None, tag)
        return [message.tag for message in await asyncio.gather(*probes)]

    with within(PATIENCE / 2):
        assert asyncio.run(main()) == [*range(40)] * 2


def test_a_slow_step_of_a_handshake_stalls_no_accept(wire, monkeypatch):
    inside, leave, meet = threading.Event(), threading.Event(), negotiation.TRANSPORTS["shm"]

    def slow(meeting):
        if not meeting.is_client:
            inside.set(), leave.wait(5)
        return meet(meeting)

    monkeypatch.setitem(negotiation.TRANSPORTS, "shm", slow)
    with pinwire.listen(ANY_PORT, authkey=KEY) as listener:
        client = in_thread(pinwire.connect, listener.address, authkey=KEY)
        assert inside.wait(PATIENCE)
        with within(2), pytest.raises(TimeoutError):
            listener.accept(0.01)
        leave.set()
        wire.own(client.result(PATIENCE))
