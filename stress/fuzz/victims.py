"""A real connection for a hand-written peer to talk to."""

import mmap
import socket
from contextlib import closing
from functools import partial

from support import rogue as r

import pinwire
from pinwire._api.connection import from_link
from pinwire._options import resolve
from pinwire._wireup import handshake

# Without CMA, as the addresses that the peer makes up would be this process's own.
OPTIONS = resolve({"cma": "off", "spin": 0, "max_message_bytes": "16M", "max_queued_bytes": "4M"})


class Rogue(r.Rogue):
    """Shakes hands in this thread, which saves each input several waits for another."""

    def __init__(self):
        near, self.socket = socket.socketpair()
        self.socket.sendall(r.greeting() + b"y")
        try:
            next(handshake.as_server(near, OPTIONS))
        except StopIteration as done:
            end, terms = done.value
        with closing(end):
            self.memory = mmap.mmap(end.memory, 2 * r.SIDE)
            self.poke(r.CLAIMED, 1)
            self.victim = handshake.welcome(
                end, OPTIONS, "fuzz", terms, partial(from_link, OPTIONS, "fuzz")
            )
        self._offsets, self._life = [0, 0, 0], None


def outcome(function, *args, **keywords):
    """The name of the error, if it is one that a peer's bytes may cause."""
    try:
        function(*args, **keywords)
    except (pinwire.PinwireError, TimeoutError) as error:
        return type(error).__name__
    return "accepted"
