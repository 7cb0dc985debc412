"""A TCP peer that holds the key: the rest of the handshake, and then frames on the byte stream.

An input is a length of one byte, that many bytes of handshake, and then steps as in `frames`.
"""

import functools
import json
import select
import socket
import struct
from contextlib import ExitStack, closing, suppress
from functools import partial

from support import rogue as r

import pinwire
from pinwire._api.connection import from_link
from pinwire._options import resolve
from pinwire._wireup import handshake, negotiation
from stress.fuzz import frames
from stress.fuzz.frames import ACT, BULK, CONTROL, MESSAGES, act, steps

RAW = frames.SLOT  # a socket has no slots, so this verb writes bytes with no prefix
FATE, CLOSING, CLOSED = 16, 1, 2
# The transport is forced, since the others would connect to a name that the input makes up.
OPTIONS = resolve(
    {"transport": "socket", "authkey": "secret", "spin": 0, "max_message_bytes": "16M"}
)


def remarks(*contents):
    texts = [json.dumps(content).encode() for content in contents]
    said = b"".join(struct.pack("<I", len(text)) + text for text in texts)
    return bytes([len(said)]) + said


def framed(kind, frame=b"", poured=b""):
    padding = bytes(-(len(frame) + len(poured)) % 8)
    return struct.pack("HHI", len(frame), kind, len(poured)) + frame + padding + poured


def offer(table, space=0):
    return frames.offer(table, 32, space=space)[1]


_HELLO = remarks({"transport": "auto", "present": ["shm", "socket"], "process": "other"}, {})
_FORM, _BODY = r.form(32), (BULK, r.data(bytes(32)))
_POURED = RAW, framed(BULK, r.data(b"", value=32), bytes(32))
_CLOSE = RAW, framed(FATE + CLOSING) + framed(FATE + CLOSED)
_SCRIPTS = [
    [(MESSAGES, r.whole(_FORM, bytes(32))), act(frames.RECV), _CLOSE],
    [(MESSAGES, r.start(_FORM, 32, bytes(8))), (MESSAGES, r.more(bytes(24))), act(frames.CLAIM)],
    [offer(_FORM), act(frames.RECV_STRIDED), _BODY],
    [offer(_FORM), act(frames.RECV_INTO), _POURED],
    [offer(_FORM), act(frames.RECV_INTO), act(frames.CANCEL), _POURED, act(frames.RECV)],
    [offer(_FORM), act(frames.RECV), (CONTROL, r.note(r.CANCEL))],
    [act(frames.SEND), (CONTROL, r.note(r.CTS)), (CONTROL, r.note(r.STOP))],
    [(MESSAGES, r.whole(frames.ask(0, 4), space=frames.WINDOWS))],
    [offer(frames.ask(2, 4), frames.WINDOWS), _POURED, act(frames.REVOKE)],
]
SEEDS = [_HELLO + steps(*script) for script in _SCRIPTS]


class Scene(frames.Scene):
    def step(self, verb, body):
        body = body.replace(frames.SECRET, self.window.key[-16:])
        if verb == ACT and body:
            self.act(body[0])
        elif verb <= RAW:
            with suppress(ConnectionError):
                self.peer.sendall(body if verb == RAW else framed(verb, body))
        self.conn.poll(0)


@functools.cache
def door():
    return socket.create_server(("127.0.0.1", 0))


def meet(near, far, said):
    """Steps both sides in turn. Returns None if the victim is left waiting for more."""
    ours = handshake.greet(far, OPTIONS, "client")
    with closing(
        negotiation.connect(near, OPTIONS, "fuzz", "server", partial(from_link, OPTIONS, "fuzz"))
    ) as theirs:
        for _ in ours:
            next(theirs)
        far.sendall(said)
        try:
            while select.select([near], [], [], 0)[0]:
                next(theirs)
        except StopIteration as done:
            return done.value
    return None


def feed(data):
    end = 1 + data[0] if data else 0
    with ExitStack() as stack:
        far = stack.enter_context(socket.create_connection(door().getsockname(), 10))
        far.setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
        )  # frees the port
        far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        near = stack.enter_context(door().accept()[0])
        near.setblocking(False)
        far.setblocking(False)
        try:
            if (conn := meet(near, far, data[1:end])) is None:
                return "unfinished"
            stack.callback(conn._abort)
            scene = Scene(far, conn)  # what followed the handshake may have ended it already
        except pinwire.PinwireError as error:
            return type(error).__name__
        result = scene.outcome(data[end:])
    scene.check_guards()
    return result
