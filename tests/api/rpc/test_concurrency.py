"""`on(concurrency=)`, with threads and with coroutines."""

import asyncio
import threading

import numpy as np
import pytest
from support.loops import on_both_loops
from support.peers import PATIENCE, Wire, eventually, in_thread

import pinwire
from pinwire import aio
from pinwire._api.rpc import server as rpc_server
from pinwire._api.rpc import threads


@pytest.fixture(autouse=True)
def brief_threads(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_TIMEOUT", 0.02)


@pytest.fixture(params=["shm", "socket"])
def wire(request, cleanup):
    return Wire(cleanup, request.param)


def test_that_many_calls_overlap_and_no_more(wire):
    (client, server), (other, other_server) = wire.pair(), wire.pair()
    entered, gate = [], threading.Semaphore(0)

    def hold(number):
        entered.append(number)
        assert gate.acquire(timeout=PATIENCE)
        return np.full(100_000, number)

    server.on("hold", hold, concurrency=3)
    server.on("echo", lambda value: value)
    other_server.on("echo", lambda value: value)
    calls = [in_thread(client.call, "hold", number) for number in range(3)]
    assert eventually(lambda: len(entered) == 3)
    assert client.call("echo", 1, timeout=PATIENCE) == 1
    calls += [in_thread(client.call, "hold", number) for number in range(3, 8)]
    assert eventually(lambda: server.stats()["received"]["messages"] >= 5)
    assert other.call("echo", 2, timeout=PATIENCE) == 2 and len(entered) == 3
    gate.release(8)
    assert [set(call.result(PATIENCE)) for call in calls] == [{number} for number in range(8)]


def test_a_failure_frees_its_place(wire):
    client, server = wire.pair()
    server.on("invert", lambda value: 1 / value, concurrency=2)
    for _ in range(3):
        with pytest.raises(pinwire.RemoteError, match="ZeroDivisionError"):
            client.call("invert", 0, timeout=PATIENCE)
    assert client.call("invert", 2, timeout=PATIENCE) == 0.5


def test_such_a_handler_may_call_back(wire):
    client, server = wire.pair()
    client.on("double", lambda value: 2 * value)
    server.on("ask", lambda value: server.call("double", value), concurrency=2)
    assert client.call("ask", 4, timeout=PATIENCE) == 8


def test_close_waits_for_them_and_no_longer(wire, monkeypatch):
    monkeypatch.setattr(rpc_server, "TIMEOUT", 2 * PATIENCE)
    client, server = wire.pair()
    entered, gate = threading.Event(), threading.Event()
    server.on("hold", lambda _: (entered.set(), gate.wait(PATIENCE))[1], concurrency=2)
    call = in_thread(client.call, "hold")
    assert entered.wait(PATIENCE)
    closing = in_thread(server.close, None)
    assert eventually(lambda: server._source().service.on_change)
    gate.set()
    assert call.result(PATIENCE) is True and closing.result(PATIENCE) is None


def test_a_missing_handler_holds_up_no_other_connection(wire, monkeypatch):
    monkeypatch.setattr(rpc_server, "SETTLING_TIME", 2 * PATIENCE)
    (client, server), (other, other_server) = wire.pair(), wire.pair()
    for conn in server, other_server:
        conn.on("echo", lambda value: value)
    early = in_thread(client.call, "late", 3)
    assert eventually(lambda: server.stats()["received"]["messages"])
    assert other.call("echo", 1, timeout=PATIENCE) == 1
    server.on("late", float)
    assert early.result(PATIENCE) == 3.0


@on_both_loops
async def test_coroutines_overlap_up_to_the_limit_and_close_waits_for_them(wire):
    client, server = map(aio.Connection, wire.pair())
    running, counts, full = set(), [], asyncio.Event()

    async def hold(number):
        running.add(number)
        counts.append(len(running))
        if len(running) == 3:
            full.set()
        await full.wait()
        await asyncio.sleep(0.005)
        running.remove(number)
        return number

    server.on("hold", hold, concurrency=3)
    numbers = list(range(9))
    assert await asyncio.gather(*(client.call("hold", number) for number in numbers)) == numbers
    assert max(counts) == 3
    full.clear()
    last = asyncio.ensure_future(client.call("hold", 9))
    while not running:
        await asyncio.sleep(0)
    asyncio.get_running_loop().call_later(0.01, full.set)
    await server.close()
    assert await last == 9


def test_a_bad_concurrency_registers_nothing(wire):
    _, server = wire.pair()
    for bad, error in (0, ValueError), (-1, ValueError), (1.5, TypeError), (None, TypeError):
        with pytest.raises(error, match="concurrency must be"):
            server.on("a", str, concurrency=bad)
    assert server._source().service is None
