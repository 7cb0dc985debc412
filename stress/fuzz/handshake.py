"""The handshake, from either side. An input is a byte of choices, and what the peer says."""

import os
import select
import socket
from contextlib import ExitStack, closing
from functools import partial

from support import rogue as r

import pinwire
from pinwire._api.connection import from_link
from pinwire._options import resolve
from pinwire._wireup import handshake

AS_CLIENT, WITH_KEY, SHORT_MEMORY, UNSEALED = 1, 2, 4, 8
DESCRIPTORS = 16  # times their number, for a client
GREETING = len(r.greeting())
OPTIONS = resolve({}), resolve({"authkey": "secret"})

SEEDS = [
    bytes([0]) + r.greeting() + b"y",
    bytes([WITH_KEY]) + r.greeting(has_key=True) + bytes(32),
    bytes([AS_CLIENT + 3 * DESCRIPTORS]) + r.greeting() + b"yy",
    bytes([AS_CLIENT + WITH_KEY]) + r.greeting(has_key=True) + bytes(32),
]


def speak(sock, choices, said):
    sock.sendall(said[:GREETING])
    size = 4096 if choices & SHORT_MEMORY else 2 * r.SIDE
    fds = [r.sealed_memory(size, 0) if choices & UNSEALED else r.sealed_memory(size)]
    fds += [os.eventfd(0) for _ in range(3)]
    passed = fds[: choices // DESCRIPTORS % 5] if choices & AS_CLIENT else []
    if said[GREETING:]:
        socket.send_fds(sock, [said[GREETING:]], passed)
    for fd in fds:
        os.close(fd)
    sock.shutdown(socket.SHUT_WR)


def finish(steps, sock):
    with closing(steps):
        try:
            while True:
                next(steps)
                assert select.select([sock], [], [], 10)[0], "it waits for a peer that hung up"
        except StopIteration as done:
            return done.value


def shake(sock, choices):
    options = OPTIONS[bool(choices & WITH_KEY)]
    adopt = partial(from_link, options, "fuzz")
    if choices & AS_CLIENT:
        return finish(handshake.as_client(sock, options, "fuzz", adopt), sock)
    end, terms = finish(handshake.as_server(sock, options), sock)
    with closing(end):
        return handshake.welcome(end, options, "fuzz", terms, adopt)


def feed(data):
    choices = data[0] if data else 0
    with ExitStack() as stack:
        near, far = map(stack.enter_context, socket.socketpair())
        near.setblocking(False)
        speak(far, choices, data[1:])
        try:
            connection = shake(near, choices)
        except (pinwire.ProtocolError, pinwire.AuthError, OSError) as error:
            return type(error).__name__
        connection._abort()
    assert not choices & WITH_KEY, "a peer got in without the key"
    assert data[1:13] == r.greeting()[:12], "a peer got in with another protocol"
    return "accepted"
