"""`pinwire.aio`: connecting, waiting, cancelling and closing, under both event loops."""

import asyncio
import multiprocessing
import os
import resource
import signal
import time
from contextlib import suppress

import numpy as np
import pytest
from support.loops import on_both_loops, started
from support.peers import PATIENCE, in_thread, unique_address

import pinwire
from pinwire import aio

LARGE = np.arange(200_000)


@pytest.fixture
def ends(wire):
    return [aio.Connection(end) for end in wire.pair()]


async def cancelled(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@on_both_loops
async def test_connect_waits_for_the_listener_without_blocking_the_loop():
    address = unique_address()
    connecting = await started(aio.connect(address, authkey="k"))
    async with aio.listen(address, authkey="k") as listener, await listener.accept() as server:
        async with await connecting as client:
            for number in range(3):
                await client.send({"n": number})
        assert [message["n"] async for message in server] == [0, 1, 2]
        with pytest.raises(pinwire.AuthError):
            await aio.connect(address, authkey="wrong")
    with pytest.raises(TimeoutError):
        await aio.connect(address, timeout=0.01)


@on_both_loops
async def test_accept_times_out_is_cancelled_without_loss_and_ends_at_close():
    with aio.listen(unique_address()) as listener:
        with pytest.raises(TimeoutError):
            await listener.accept(0.01)
        accepting = await started(listener.accept())
        with pinwire.connect(listener.address) as client:
            await cancelled(accepting)
            client.send("hello")
            async with await listener.accept(0) as server:
                assert await server.recv() == "hello"
        accepting = await started(listener.accept())
    with pytest.raises(pinwire.ClosedError):
        await accepting


def serve_once(conn):
    async def main():
        async with conn:
            await conn.send(await conn.recv() + 1)

    asyncio.run(main())


def test_an_end_of_a_pair_goes_to_another_process():
    async def main():
        async with near:
            await near.send(1)
            return await near.recv(timeout=PATIENCE)

    near, far = aio.pair()
    process = multiprocessing.get_context("fork").Process(target=serve_once, args=[far])
    process.start()
    assert asyncio.run(main()) == 2
    process.join()
    process.close()
    asyncio.run(far.close())


@on_both_loops
async def test_a_waiting_loop_sleeps_and_needs_no_thread_for_a_call(ends):
    threads = set(os.listdir("/proc/self/task"))
    tasks = [await started(ends[1].recv(tag)) for tag in range(200)]
    tasks.append(await started(ends[1].probe(999, timeout=None)))
    before = resource.getrusage(resource.RUSAGE_THREAD)
    await asyncio.sleep(0.3)
    after = resource.getrusage(resource.RUSAGE_THREAD)
    assert after.ru_nvcsw - before.ru_nvcsw <= 8
    assert after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime < 0.05
    assert set(os.listdir("/proc/self/task")) <= threads
    for tag in [999, *reversed(range(200))]:
        await ends[0].send(tag, tag)
    *values, message = await asyncio.gather(*tasks)
    assert (values, message.tag) == (list(range(200)), 999)


@on_both_loops
async def test_timeouts_are_never_early_and_withdraw_the_operation(ends):
    sender, receiver = ends
    for timeout in 0, 0.0004, 0.0104:
        start = time.monotonic()
        with pytest.raises(TimeoutError):
            await receiver.recv(timeout=timeout)
        assert time.monotonic() - start >= timeout
        with pytest.raises(TimeoutError):
            await sender.send(LARGE, timeout=timeout)
        assert await receiver.probe(timeout=timeout) is None
    with pytest.raises(ValueError, match="timeout"):
        await sender.send("never", timeout=-1)
    await sender.send("first")
    assert await receiver.recv(timeout=0) == "first"


@on_both_loops
@pytest.mark.parametrize("turns", range(4))
async def test_a_receive_cancelled_at_any_step_keeps_its_message_first(ends, turns):
    sender, receiver = ends
    receiving = await started(receiver.recv())
    await sender.send("first")
    await sender.send("second")
    for _ in range(turns):
        await asyncio.sleep(0)
    receiving.cancel()
    await asyncio.wait([receiving])
    assert (await receiver.recv() if receiving.cancelled() else receiving.result()) == "first"
    assert await receiver.recv() == "second"


@on_both_loops
async def test_a_large_receive_cancelled_after_it_has_landed_keeps_its_message(ends):
    sender, receiver = ends
    for receive in receiver.recv, lambda: receiver.recv_into({"x": np.zeros_like(LARGE)}):
        receiving = await started(receive())
        sender.isend({"x": LARGE}).wait(PATIENCE)
        await cancelled(receiving)
        assert np.array_equal((await receiver.recv(timeout=PATIENCE))["x"], LARGE)


@on_both_loops
async def test_a_cancelled_send_is_never_delivered(ends):
    await cancelled(await started(ends[0].send(LARGE)))
    await ends[0].send("next")
    assert await ends[1].recv() == "next"


@on_both_loops
async def test_a_claimed_message(ends):
    sender, receiver = ends
    probing = await started(receiver.probe(7, claim=True, timeout=None))
    sending = await started(sender.send(LARGE, 7))
    message, target = await probing, np.zeros_like(LARGE)
    assert (message.tag, message.nbytes, receiver.poll()) == (7, LARGE.nbytes, False)
    assert (await message.recv_into(target)).value is target
    assert np.array_equal(target, LARGE)
    await sending
    await sender.send("dropped")
    await sender.send("kept")
    (await receiver.probe(claim=True)).discard()
    assert await (await receiver.probe(claim=True)).recv() == "kept"


@on_both_loops
async def test_requests_of_a_blocking_connection_are_awaited(wire):
    sender, receiver = wire.pair()
    request = receiver.irecv_into(np.zeros_like(LARGE))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(request, 0.01)  # which leaves it running
    one, other = await started(request), await started(request)
    assert await sender.isend(LARGE) is None
    assert await one is await other is await request
    assert np.array_equal(request.status.value, LARGE)


@on_both_loops
async def test_a_request_that_another_thread_finishes_or_cancels_wakes_its_task(wire):
    sender, receiver = wire.pair()
    first, second = receiver.irecv(1), receiver.irecv(2)
    tasks = [await started(first), await started(second)]
    waiting = in_thread(first.wait)
    in_thread(sender.send, "one", 1)
    assert await tasks[0] == waiting.result(PATIENCE) == "one"
    in_thread(second.cancel)
    with pytest.raises(pinwire.CancelledError):
        await tasks[1]


@on_both_loops
@pytest.mark.parametrize("how", ["here", "thread", "peer", "crash"])
async def test_the_end_of_a_connection_ends_every_wait(wire, how):
    near, far = wire.pair()
    conn = aio.Connection(near)
    waits = [conn.recv(), conn.probe(timeout=None), conn.call("x"), near.irecv()]
    tasks = [await started(wait) for wait in waits]
    expected = {"peer": pinwire.PeerClosedError, "crash": pinwire.PeerLostError}
    if how == "here":
        await conn.close()
    else:
        in_thread({"thread": near.close, "peer": far.close, "crash": far._abort}[how])
    errors = await asyncio.gather(*tasks, return_exceptions=True)
    assert {type(error) for error in errors} == {expected.get(how, pinwire.ClosedError)}


@on_both_loops
async def test_a_killed_peer_ends_iteration_with_an_error(wire):
    conn, child = wire.spawn(lambda conn: (conn.send("last"), conn.recv()))
    with pytest.raises(pinwire.PeerLostError):
        async for message in aio.Connection(conn):
            assert message == "last"
            asyncio.get_running_loop().call_soon(child.kill)


@on_both_loops
async def test_close_finishes_the_sends_without_blocking_the_loop(ends):
    sender, receiver = ends
    sending, closing = await started(sender.send(LARGE)), await started(sender.close())
    assert not closing.done()
    assert [message.sum() async for message in receiver] == [LARGE.sum()]
    assert await asyncio.gather(sending, closing) == [None, None]


@on_both_loops
@pytest.mark.parametrize("how", ["timeout", "cancel", "exception"])
async def test_a_close_that_does_not_finish_is_no_clean_end(ends, how):
    sender, receiver = ends
    sending = await started(sender.send(LARGE))
    if how == "cancel":
        await cancelled(await started(sender.close()))
    elif how == "timeout":
        with pytest.raises(TimeoutError):
            await sender.close(0.01)
    else:
        with pytest.raises(KeyError):
            async with sender:
                raise KeyError
    assert sender.closed
    with pytest.raises(pinwire.ClosedError):
        await sending
    with pytest.raises(pinwire.PeerLostError):
        await receiver.recv()


def test_a_connection_outlives_its_event_loop(ends):
    async def exchange(value):
        await started(ends[1].recv(99))  # cancelled as the loop ends
        receiving = await started(ends[1].recv(0))
        await ends[0].send(value)
        return await receiving

    assert [asyncio.run(exchange(number)) for number in range(3)] == [0, 1, 2]


@on_both_loops
async def test_coroutine_handlers_run_on_the_loop_one_at_a_time_in_order(ends):
    client, server = ends
    events, loop = [], asyncio.get_running_loop()

    async def slow(number):
        assert asyncio.get_running_loop() is loop
        events.append(number)
        await asyncio.sleep(0.001)
        await server.send(number)
        events.append(number)
        return LARGE * number

    server.on("slow", slow)
    server.on("plain", len)
    await client.notify("slow", 0)
    results = await asyncio.gather(client.call("slow", 1), client.call("slow", 2))
    assert [result[1] for result in results] == [1, 2]
    assert events == [0, 0, 1, 1, 2, 2]
    assert [await client.recv() for _ in range(3)] == [0, 1, 2]
    assert await client.call("plain", LARGE) == len(LARGE)


@on_both_loops
async def test_a_failing_coroutine_handler_harms_only_its_own_call(ends):
    client, server = ends

    async def fail(how):
        if how == "own connection":
            await server.call("fail")
        if how == "CancelledError":
            asyncio.current_task().cancel()
            await asyncio.sleep(1)
        return object() if how == "cannot send" else 1 / (how == "fine")

    server.on("fail", fail)
    for how in "ZeroDivisionError", "own connection", "CancelledError", "cannot send":
        with pytest.raises(pinwire.RemoteError, match=how):
            await client.call("fail", how)
    assert await client.call("fail", "fine") == 1


@on_both_loops
async def test_the_reply_to_a_cancelled_call_goes_to_nobody(ends):
    client, server = ends
    gate = asyncio.Event()

    async def hold(value):
        await gate.wait()
        return value

    server.on("hold", hold)
    await cancelled(await started(client.call("hold", "cancelled")))
    with pytest.raises(TimeoutError, match="no reply"):
        await client.call("hold", LARGE, timeout=0.01)
    gate.set()
    assert await client.call("hold", "fresh") == "fresh"
    assert client.stats()["queued"] == 0


@on_both_loops
async def test_close_lets_coroutine_handlers_finish(ends):
    client, server = ends

    async def slow(value):
        await asyncio.sleep(0.01)
        return value

    server.on("slow", slow)
    calls = [await started(client.call("slow", number)) for number in range(3)]
    await server.close()
    assert await asyncio.gather(*calls) == [0, 1, 2]


@on_both_loops
async def test_a_coroutine_handler_may_call_a_peer_in_its_own_process(wire, ends):
    near, far = map(aio.Connection, wire.pair())
    far.on("inner", str)
    ends[1].on("outer", lambda value: near.call("inner", value))
    assert await ends[0].call("outer", 1) == "1"


@on_both_loops
async def test_a_timeout_of_zero_lets_other_tasks_run_while_it_waits_for_the_peer(wire):
    def offer(conn):
        request = conn.isend(np.ones(64 << 20, "u1"))
        os.kill(os.getpid(), signal.SIGSTOP)
        request.wait()

    blocking, child = wire.spawn(offer, cma="off")
    os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOWAIT)
    conn = aio.Connection(blocking)
    receiving = await started(conn.recv(timeout=0))
    assert not receiving.done()  # it has the offer, and gives the sender a moment to stream
    child.resume()
    with suppress(TimeoutError):
        await receiving


@on_both_loops
async def test_fileno_replace_and_writable(ends):
    (a, b), readable, shared = ends, asyncio.Event(), pinwire.empty(4)
    asyncio.get_running_loop().add_reader(b.fileno(), readable.set)
    await a.send(LARGE, replace=True)
    await a.isend(shared, copy=False, replace=True, writable=True)
    await readable.wait()
    asyncio.get_running_loop().remove_reader(b.fileno())
    (await b.recv())[:] = 3
    assert shared.tolist() == [3] * 4 and not b.poll()
    with aio.listen(unique_address()) as listener:
        assert pinwire.wait([listener, b], 0) == []
        async with await aio.connect(listener.address):
            assert pinwire.wait([listener, b], PATIENCE) == [listener]
