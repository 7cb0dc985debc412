"""What one kind of work costs another on the same connection, and what importing costs."""

import subprocess
import sys
import time

from benchmarks.groups.arrays import MANY_ROUNDS, echo
from benchmarks.harness.checks import check, expect, filled
from benchmarks.harness.peers import PINWIRE, PINWIRE_SOCKET, PLAIN
from benchmarks.harness.rows import ALONE, GIB, KIB, Entry, Group, Row, at_most, up_to

IMPORT = """
import time, numpy
start = time.thread_time()
import pinwire
print(time.thread_time() - start)
"""


def overtake(link, count):
    """When the small send ends, in percent of the time that the large one takes."""
    conn = link.conn
    large, small = filled(GIB, 1 + link.rank), filled(128 * KIB, 3 + link.rank)
    if link.first:
        link.barrier()
        start = time.monotonic()
        request = conn.isend(large, 1)
        conn.send(small, 2)
        conn.recv(2)  # the small one has landed, and has not merely left
        small_took = time.monotonic() - start
        request.wait()
        return {"percent": 100 * small_took / (time.monotonic() - start)}
    request = conn.irecv_into(large, 1)
    link.barrier()
    conn.recv_into(small, 2)
    conn.send(None, 2)
    request.wait()
    check(large, 1)
    check(small, 3)
    return {"percent": 0}


def echo_on_new_connection(link, count, with_handler):
    with link.connect() as conn:
        if with_handler:
            conn.on("echo", lambda value: value)
        usual = link.send, link.recv_into
        link.send, link.recv_into = conn.send, conn.recv_into
        figures = echo(link, count, 8)
        link.send, link.recv_into = usual
        expect(not with_handler or conn.call("echo", 5, timeout=30) == 5)
        link.barrier()
    return figures


def importing(link, count):
    """With bytecode cached, as it is after `pip install`."""
    cache = {"PYTHONPYCACHEPREFIX": link.path("bytecode")}
    runs = [subprocess.check_output([sys.executable, "-c", IMPORT], env=cache) for _ in range(2)]
    return {"seconds": float(runs[-1])}


GROUPS = [
    Group(
        "overtaking",
        "128 KiB sent after 1 GiB on another tag: percent of the large one's time",
        [
            Row(
                f"overtake-{name}",
                f"By {name}",
                Entry(peer, overtake),
                up_to(5, "5"),
                figure="percent",
                count=1,
                rounds=3,
            )
            for name, peer in (("shm", PINWIRE), ("socket", PINWIRE_SOCKET))
        ],
    ),
    Group(
        "handlers",
        "An 8 B echo on a connection that has a handler: one-way time",
        [
            Row(
                f"handler-{name}",
                f"By {name}",
                Entry(peer, echo_on_new_connection, with_handler=True),
                at_most(1.1),
                {"without": Entry(peer, echo_on_new_connection, with_handler=False)},
                rounds=MANY_ROUNDS,
            )
            for name, peer in (("shm", PINWIRE), ("socket", PINWIRE_SOCKET))
        ],
    ),
    Group(
        "import",
        "`import pinwire`, after NumPy",
        [
            Row(
                "import-time",
                "CPU time",
                Entry(PLAIN, importing),
                up_to(0.05, "50 ms"),
                placement=ALONE,
                count=1,
                rounds=5,
            )
        ],
    ),
]
