"""A listener with many idle connections."""

import resource
import time
from contextlib import ExitStack, contextmanager

from benchmarks.harness.checks import expect
from benchmarks.harness.peers import PINWIRE
from benchmarks.harness.rows import Entry, Group, Row, under, up_to

CROWD, FEW = 1000, 100
IDLE_SECONDS = 2


@contextmanager
def crowd(link, size=CROWD, transport="shm"):
    import pinwire

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    address, options = f"shm://{link.path('crowd')}", {}
    if transport != "shm":
        address, options = "tcp://127.0.0.1:0", {"transport": transport, "authkey": link.folder}
    with ExitStack() as stack:
        listener = stack.enter_context(pinwire.listen(address, **options)) if link.first else None
        address = link.exchange(listener and listener.address)
        conns = [
            listener.accept() if listener else pinwire.connect(address, **options)
            for _ in range(size)
        ]
        for conn in conns:
            stack.enter_context(conn).send(None)
        for conn in conns:
            conn.recv()
        link.barrier()
        yield conns
        # However long they were quiet, the next message must show.
        link.barrier()
        if link.first:
            expect(pinwire.wait(conns, 30) == [conns[-1]])
        else:
            conns[-1].send(None)
        link.barrier()


def idle(link, count):
    """The share of a core that a process uses while it waits for all of them."""
    import pinwire

    with crowd(link) as conns:
        start, used = time.monotonic(), time.process_time()
        expect(pinwire.wait(conns, IDLE_SECONDS) == [])
        return {"percent": 100 * (time.process_time() - used) / (time.monotonic() - start)}


def asleep(link, count, size, transport):
    """The same while it sleeps, so that all of it is the library's."""
    with crowd(link, size, transport):
        time.sleep(1)
        start, used = time.monotonic(), time.process_time()
        time.sleep(2 * IDLE_SECONDS)
        return {"percent": 100 * (time.process_time() - used) / (time.monotonic() - start)}


def added_to_wait(link, count):
    import pinwire

    def cost(conns):
        wait = pinwire.wait
        for _ in range(100):
            expect(wait(conns, 0) == [])
        start = time.process_time()
        for _ in range(count):
            wait(conns, 0)
        return (time.process_time() - start) / count

    with crowd(link) as conns:
        added = cost(conns) - cost(conns[:FEW]) if link.first else 0
        return {"seconds": added / (CROWD - FEW)}


GROUPS = [
    Group(
        "crowds",
        "1,000 idle connections to one listener",
        [
            Row(
                "crowd-idle",
                "Percent of a core, in a `wait` for them all",
                Entry(PINWIRE, idle),
                under(1, "1"),
                figure="percent",
                count=1,
                rounds=3,
            ),
            Row(
                "crowd-wait",
                "What each adds to `wait`",
                Entry(PINWIRE, added_to_wait),
                up_to(20e-9, "20 ns"),
                count=3000,
                rounds=5,
            ),
        ],
    ),
    Group(
        "idle",
        "Idle connections: percent of a core",
        [
            Row(
                f"idle-{transport}",
                f"{size:,} by {transport}",
                Entry(PINWIRE, asleep, size=size, transport=transport),
                under(1, "1"),
                figure="percent",
                count=1,
                rounds=3,
            )
            for size, transport in ((2000, "shm"), (2000, "socket"), (100, "fabric"))
        ],
    ),
]
