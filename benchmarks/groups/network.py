"""The socket transport, on loopback."""

from benchmarks.groups.arrays import echo
from benchmarks.harness.peers import OPEN_MPI_TCP, PINWIRE_ENCRYPTED, PINWIRE_SOCKET, SSL
from benchmarks.harness.rows import MIB, Entry, Group, Row, at_most, each, size_text, slug


def socket_row(size, limit):
    return Row(
        f"socket-{slug(size)}",
        size_text(size),
        Entry(PINWIRE_SOCKET, echo, size=size),
        at_most(limit),
        each([OPEN_MPI_TCP], echo, size=size),
    )


def encrypted_row(size):
    return Row(
        f"encrypted-{slug(size)}",
        size_text(size),
        Entry(PINWIRE_ENCRYPTED, echo, size=size),
        at_most(1.0),
        each([SSL], echo, size=size),
        {"pinwire, plain": Entry(PINWIRE_SOCKET, echo, size=size)},
    )


LIMITS = {8: 1.25, MIB: 0.95, 16 * MIB: 0.95}

GROUPS = [
    Group(
        "socket",
        "An array echoed over TCP on loopback: one-way time",
        [socket_row(size, limit) for size, limit in LIMITS.items()],
    ),
    Group(
        "encrypted",
        "An array echoed over TLS on loopback: one-way time",
        [encrypted_row(size) for size in (8, 16 * MIB)],
    ),
]
