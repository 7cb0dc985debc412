"""Round trips under an event loop, and remote calls."""

import importlib

from benchmarks.harness.checks import check, expect, filled
from benchmarks.harness.peers import PINWIRE, PIPE, PYZMQ
from benchmarks.harness.rows import FASTER, KIB, Entry, Group, Row, at_most

QUESTION = {"name": "add", "left": 2, "right": 3.5}
ANSWER = {"name": "add", "result": 5.5}


def time_awaited(link, count, loop, send, recv_into):
    array = filled(KIB, 1 + link.rank)
    one, two = (send, recv_into) if link.first else (recv_into, send)

    async def trips(count):
        for _ in range(count):
            await one(array)
            await two(array)

    loop.run_until_complete(trips(1 + count // 10))
    link.barrier()
    if not link.first:
        array[:] = 0
    figures = link.timed(lambda: loop.run_until_complete(trips(count)), count)
    check(array, 1)
    return figures


def awaited_pinwire(link, count, loops):
    from pinwire import aio

    async def connect():
        address = f"shm://{link.path('aio')}"
        if link.first:
            with aio.listen(address) as listener:
                link.barrier()
                return await listener.accept()
        link.barrier()
        return await aio.connect(address)

    loop = importlib.import_module(loops).new_event_loop()
    conn = loop.run_until_complete(connect())
    figures = time_awaited(link, count, loop, conn.send, conn.recv_into)
    loop.run_until_complete(conn.close())
    loop.close()
    return figures


def awaited_zmq(link, count, loops):
    import zmq.asyncio

    loop = importlib.import_module(loops).new_event_loop()
    with zmq.asyncio.Context() as context, context.socket(zmq.PAIR) as socket:
        link.join(socket, "aio")
        figures = time_awaited(link, count, loop, socket.send, socket.recv_into)
    loop.close()
    link.barrier()
    return figures


def add(question):
    return {"name": question["name"], "result": question["left"] + question["right"]}


def time_calls(link, count, trips):
    """`trips` returns the last answer, in the process that asks."""
    answers = []
    link.barrier()
    trips(1 + count // 10)
    figures = link.timed(lambda: answers.append(trips(count)), count)
    expect(answers == [ANSWER if link.first else None])
    return figures


def call_pinwire(link, count):
    def trips(count):
        for _ in range(count if link.first else 0):
            answer = conn.call("add", QUESTION)
        return answer if link.first else None

    with link.connect() as conn:
        if not link.first:
            conn.on("add", add)
        return time_calls(link, count, trips)


def call_pipe(link, count):
    send, recv = link.send_object, link.recv_object

    def ask(count):
        for _ in range(count):
            send(QUESTION)
            answer = recv()
        return answer

    def serve(count):
        for _ in range(count):
            send(add(recv()))

    return time_calls(link, count, ask if link.first else serve)


GROUPS = [
    Group(
        "aio",
        "An awaited 1 KiB round trip",
        [
            Row(
                f"await-{loops}",
                f"On {loops}",
                Entry(PINWIRE, awaited_pinwire, loops=loops),
                at_most(0.5),
                {"zmq.asyncio": Entry(PYZMQ, awaited_zmq, loops=loops)},
            )
            for loops in ("asyncio", "uvloop")
        ],
    ),
    Group(
        "calls",
        "A remote call: round trip",
        [
            Row(
                "call",
                "A small dict each way",
                Entry(PINWIRE, call_pinwire),
                FASTER,
                {"Pipe": Entry(PIPE, call_pipe)},
            )
        ],
    ),
]
