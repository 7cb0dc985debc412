"""Frames of every lane, with charts, loans and window requests, between the victim's own calls.

An input is a series of steps: a verb, a length of one byte, and that many bytes.
"""

import os
import socket
import struct

import numpy as np
from support import rogue as r

import pinwire
from stress.fuzz.victims import Rogue, outcome

VERBS = MESSAGES, CONTROL, BULK, SLOT, VERDICT, DESCRIPTOR, ACT = range(7)
RECV, RECV_INTO, RECV_STRIDED, SEND, SEND_SHARED, CANCEL, CLAIM, REVOKE, SERVE = range(9)
ARENA, LEND, RELEASED = 12, 14, 18
LENT, CHARTED = 32, 128
CALLS, WINDOWS = 1, 3
HEADER = 4 << 20
SECRET = b"the window's key"  # stands for the real one, which no fuzzer could guess
ROWS, ROW, GUARD = 16, 8, 0xA5
LARGE = np.ones(70_000, np.uint8)


def steps(*pairs):
    return b"".join(bytes([verb, len(body)]) + body for verb, body in pairs)


def act(what):
    return ACT, bytes([what])


def offer(table, nbytes, chart=b"", flags=0, space=0):
    flags |= r.RTS | CHARTED * bool(chart)
    frame = bytearray(r.start(table + chart, nbytes, flags=flags, address=len(chart)))
    frame[1] = space
    return (SLOT, bytes([0, 1 << 3])), (MESSAGES, bytes(frame))


def chart(reach, run, nbytes, axes=(), index=(), record=b"", address=0):
    legend = struct.pack("IIQ", bool(record), 1, len(index))
    stretch = struct.pack("BBBxIQQQ", reach, len(axes), bool(index), 0, address, run, nbytes)
    numbers = [number for axis in axes for number in axis]
    return legend + record + np.int64(index).tobytes() + stretch + np.int64(numbers).tobytes()


def ask(verb, count, index=()):
    return struct.pack(
        f"BBxxI16s{3 + len(index)}q", verb, bool(index), 0, SECRET, 1, 2, count, *index
    )


def loan(run, nbytes, *axis):
    arena = struct.pack("B7xQQQ", ARENA, 1, 1 << 30, HEADER + 4096)
    lend = struct.pack(f"BBxxI4Q{len(axis)}q", LEND, bool(axis), 0, 1, HEADER, run, nbytes, *axis)
    return (DESCRIPTOR, b""), (MESSAGES, arena), (MESSAGES, lend)


_FORM, _BODY = r.form(32), (BULK, r.data(bytes(32)))
_RECORD = struct.pack("II16sQQQII64s", 1, 0, b"", 1 << 30, 4096, 1, 64, 0, b"")
SEEDS = [
    steps((MESSAGES, r.whole(_FORM, bytes(32))), act(RECV)),
    steps(act(RECV_INTO), (MESSAGES, r.start(_FORM, 32, bytes(8))), (MESSAGES, r.more(bytes(24)))),
    steps((MESSAGES, r.start(_FORM, 32, b"x")), act(CLAIM), (MESSAGES, r.label(r.ABORT))),
    steps(*offer(_FORM, 32), act(RECV_STRIDED), _BODY),
    steps(*offer(_FORM, 32), act(RECV), act(CANCEL), (CONTROL, r.note(r.CANCEL))),
    steps(*offer(_FORM, 32, chart(1, 8, 32, [(4, 16)], address=4096)), act(RECV), _BODY),
    steps(*offer(_FORM, 32, chart(3, 32, 32, record=_RECORD)), act(RECV_INTO), _BODY),
    steps(*loan(64, 64), *offer(_FORM, 32, chart(2, 16, 32, [(2, 16)], [3, 0]), LENT), act(RECV)),
    steps(*loan(8, 32, 4, 16), *offer(_FORM, 32, flags=LENT), act(RECV_STRIDED)),
    steps(*loan(32, 32), (MESSAGES, r.whole(_FORM[:3] + b"\1" + _FORM[4:])), act(RECV)),
    steps(act(SEND), (CONTROL, r.note(r.CTS)), (CONTROL, r.note(r.STOP))),
    steps(act(SEND_SHARED), (VERDICT, bytes([0, 1 << 3 | 1])), (CONTROL, r.note(r.FIN))),
    steps(act(SEND), (CONTROL, r.note(r.CREDIT, value=256)), (CONTROL, r.note(RELEASED))),
    steps((MESSAGES, r.whole(ask(0, 4), space=WINDOWS)), act(REVOKE)),
    steps((MESSAGES, r.whole(ask(1, 0, [3, 9]), space=WINDOWS)), (CONTROL, r.note(r.CTS))),
    steps(*offer(ask(2, 4), 32, space=WINDOWS), _BODY),
    steps(*offer(ask(2, 0, [15, 0, 7, 8]), 32, chart(0, 32, 32), space=WINDOWS), _BODY),
    steps(act(SERVE), (MESSAGES, r.whole(_FORM, bytes(32), space=CALLS))),
]


class Scene:
    """The victim's targets and its window lie between guards."""

    def __init__(self, peer, conn):
        self.peer, self.conn, self.requests = peer, conn, []
        self.memory = np.full((7, ROWS * ROW), GUARD, np.uint8)
        self.window = self.conn.expose(self.memory[1].reshape(ROWS, ROW), writable=True)

    def step(self, verb, body):
        if verb <= BULK and body:
            self.peer.write(verb, body.replace(SECRET, self.window.key[-16:]))
        elif verb in (SLOT, VERDICT) and len(body) >= 2:
            slots = r.SLOTS if verb == SLOT else r.SLOTS - r.SIDE  # ours, or the victim's
            self.peer.poke(slots + 4 * body[0], int.from_bytes(body[1:5], "little"))
        elif verb == DESCRIPTOR:
            fd = r.sealed_memory(HEADER + 4096)
            try:
                socket.send_fds(self.peer.socket, [b"\1"], [fd])
            except BrokenPipeError:
                pass
            finally:
                os.close(fd)
        elif verb == ACT and body:
            self.act(body[0])
        self.conn.poll(0)

    def act(self, what):
        conn, post = self.conn, self.requests.append
        if what == RECV:
            post(conn.irecv())
        elif what == RECV_INTO:
            post(conn.irecv_into(self.memory[3, :32]))
        elif what == RECV_STRIDED:
            post(conn.irecv_into(self.memory[5, ::4], partial=True))
        elif what == SEND:
            post(conn.isend(LARGE))
        elif what == SEND_SHARED:
            post(conn.isend(pinwire.empty(LARGE.size, "uint8")))
        elif what == CANCEL and self.requests:
            self.requests[-1].cancel()
        elif what == CLAIM and (message := conn.probe(claim=True)):
            message.discard()
        elif what == REVOKE:
            self.window.close()
        elif what == SERVE:
            conn.on("echo", lambda value: None)

    def play(self, data):
        for _ in range(40):  # so few that no ring fills
            if len(data) < 2:
                break
            verb, size = data[:2]
            self.step(verb % len(VERBS), data[2 : 2 + size])
            data = data[2 + size :]
        for request in self.requests:
            outcome(request.wait, 0)
        self.conn.poll(0)

    def outcome(self, data):
        result = outcome(self.play, data)
        return "refused" if self.conn.closed else result

    def check_guards(self):
        assert (self.memory[::2] == GUARD).all() and (self.memory[3, 32:] == GUARD).all()
        assert (self.memory[5].reshape(-1, 4)[:, 1:] == GUARD).all()


def feed(data):
    with Rogue() as peer:
        peer.show_life()
        scene = Scene(peer, peer.victim)
        result = scene.outcome(data)
    scene.check_guards()
    return result
