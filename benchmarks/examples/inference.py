"""The inference server, and one on zmq.asyncio. One process serves; the other is all clients."""

import asyncio
import contextlib
import functools
import importlib
import time

import numpy as np

from benchmarks.harness.checks import expect

WARM_UP = 25  # requests from each client


def _ask(count, loop, clients):
    """`clients` are coroutine functions that take features and return the answer."""
    from examples.inference_server import REQUEST, WEIGHTS, whole_numbers

    inputs = [whole_numbers(1 + number, REQUEST) for number in range(len(clients))]

    async def client(infer, features, count):
        for request in range(count):
            features[0, 0] = request
            answer = await infer(features)
        return answer

    async def crowd(count):
        return await asyncio.gather(*map(client, clients, inputs, [count] * len(clients)))

    loop.run_until_complete(crowd(WARM_UP))
    start = time.monotonic()
    answers = loop.run_until_complete(crowd(count))
    elapsed = time.monotonic() - start
    expect(np.array_equal(answers, np.array(inputs) @ WEIGHTS))
    return {"seconds": elapsed / (count * len(clients)), "elapsed": elapsed}


def _loop(loops):
    return contextlib.closing(importlib.import_module(loops).new_event_loop())


def infer_pinwire(link, count, loops):
    from examples.inference_server import CLIENTS, infer, serve
    from pinwire import aio

    address = f"shm://{link.path('inference')}"
    with _loop(loops) as loop:
        if link.first:
            return loop.run_until_complete(serve(address, CLIENTS))
        conns = [loop.run_until_complete(aio.connect(address)) for _ in range(CLIENTS)]
        figures = _ask(count, loop, [functools.partial(infer, conn) for conn in conns])
        for conn in conns:
            loop.run_until_complete(conn.close())
        return figures


def infer_zmq(link, count, loops):
    """A ROUTER and a DEALER for each client. Bare bytes travel: both sides know the shapes."""
    import zmq.asyncio

    from examples.inference_server import CLIENTS, REQUEST, WEIGHTS

    address, answer_shape = f"ipc://{link.path('inference')}", (REQUEST[0], WEIGHTS.shape[1])

    async def serve(socket):
        # One await for each request. Its second frame is there already, and a ROUTER never waits
        # to send, so a plain socket does those without making a future.
        plain, features = zmq.Socket.shadow(socket.underlying), np.empty(REQUEST, np.float32)
        for _ in range(CLIENTS * (WARM_UP + count)):
            sender = await socket.recv()
            plain.recv_into(features)
            plain.send(sender, zmq.SNDMORE)
            plain.send(features @ WEIGHTS)

    async def infer(socket, features):
        await socket.send(features)
        return np.frombuffer(await socket.recv(), np.float32).reshape(answer_shape)

    figures = None
    with _loop(loops) as loop:
        context = zmq.asyncio.Context()
        if link.first:
            sockets = [context.socket(zmq.ROUTER)]
            sockets[0].bind(address)
            link.barrier()
            loop.run_until_complete(serve(sockets[0]))
        else:
            link.barrier()
            sockets = [context.socket(zmq.DEALER) for _ in range(CLIENTS)]
            for socket in sockets:
                socket.connect(address)
            figures = _ask(count, loop, [functools.partial(infer, socket) for socket in sockets])
        link.barrier()
        context.destroy(linger=0)
    return figures
