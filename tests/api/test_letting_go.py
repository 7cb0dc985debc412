"""However an operation ends, its arrays are free with no further call and no cycle collector."""

import asyncio
import gc
import weakref
from contextlib import suppress

import numpy as np
import pytest
from support.peers import PATIENCE, Wire, eventually

import pinwire
from pinwire import aio

SIZE = 100_000


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def dropped_send(near, far, array):
    near.isend(array)
    far.recv()


def kept_send(near, far, array):
    request = near.isend({"a": array})
    far.recv()
    return request


def dropped_receive(near, far, array):
    near.irecv_into(array)
    far.send(np.ones(SIZE))


def cancelled_send(near, far, array):
    request = near.isend(array)
    assert request.cancel()
    with suppress(pinwire.CancelledError):
        request.wait()
    return request


def cancelled_receive(near, far, array):
    request = near.irecv_into([array])
    assert request.cancel()
    with suppress(pinwire.CancelledError):
        request.wait()
    return request


def timed_out(near, far, array):
    for call in near.send, near.recv_into, lambda value, timeout: near.call("x", value, timeout=0):
        with suppress(TimeoutError):
            call(array, timeout=0.01)


def mismatched(near, far, array):
    request = near.irecv_into(array)
    far.send(np.ones(1))
    with suppress(pinwire.MismatchError):
        request.wait()
    return request


def peer_closed(near, far, array):
    request = near.isend(array)
    far.close()
    return request


def argument_and_result(near, far, array):
    results = [array]
    far.on("swap", lambda value: results.pop())
    near.call("swap", array)


def window_access(near, far, array):
    remote = near.open_window(far.expose(np.ones(SIZE), writable=True).key)
    remote.iread(array)
    return remote, remote.iwrite(array)


def cancelled_task(near, far, array):
    async def main():
        for call in aio.Connection(near).send, aio.Connection(near).recv_into:
            with suppress(TimeoutError):
                await call(array, timeout=0.01)
            task = asyncio.create_task(call(array))
            await asyncio.sleep(0.01)
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    asyncio.run(main())


@pytest.mark.parametrize("transport", ["shm", "socket"])
@pytest.mark.parametrize(
    "ending",
    [
        *(dropped_send, kept_send, dropped_receive, cancelled_send, cancelled_receive, timed_out),
        *(mismatched, peer_closed, argument_and_result, window_access, cancelled_task),
    ],
)
def test_the_array_is_free(cleanup, ending, transport):
    ends, array = Wire(cleanup, transport).pair(), np.zeros(SIZE)
    reference = weakref.ref(array)
    kept = ending(*ends, array)
    del array
    assert eventually(lambda: reference() is None, 5), kept


def test_a_producer_that_drops_its_requests_gets_its_pool_back(wire):
    near, far = wire.pair()
    pool = pinwire.Pool(1 << 20, "u1", 1)
    for _ in range(20):
        near.isend(pool.get(PATIENCE))
        far.recv()
