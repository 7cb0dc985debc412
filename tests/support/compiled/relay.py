"""Forwards messages from one connection to another, with each step started by a completion hook."""

import cython
from cython import NULL, address, cast, p_char, p_void, pointer, size_t
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._protocol import post, wire
from cython.cimports.pinwire._protocol.channel import free_envelope
from cython.cimports.pinwire._protocol.op import OK, Envelope, Op, header_of, reset
from cython.cimports.pinwire._protocol.progress.worker import Worker
from cython.cimports.relay import PyGILState_Check, PyThread_get_thread_ident


@cython.cclass
class Relay:
    """The caller keeps it alive until it has forwarded `count` messages, or has failed."""

    def __init__(self, source, target, buffer, count):
        self.source, self.target = source._source(), target._source()
        self.worker = Worker([self.source, self.target])
        self.buffer, self.left, self.owner = buffer, count, PyThread_get_thread_ident()
        start: size_t = buffer.ctypes.data
        layout.set_flat(address(self.piece), cast(p_char, start), buffer.nbytes)
        self.receive.owner = self.send.owner = cast(p_void, self)
        receive_next(self)

    def wait(self, seconds):
        return self.worker.wait(now() + cast(int64_t, seconds * 1e9))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def receive_next(relay: Relay) -> cython.void:
    op = address(relay.receive)
    reset(op, wire.USER)
    op.recv.place, op.on_done = place, on_done
    post.post_receive(relay.source, op, NULL, False)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def place(op: pointer[Op], envelope: pointer[Envelope], max_kept: uint64_t) -> cython.int:
    layout.start(address(op.cursor), address(cast(Relay, op.owner).piece))
    return OK


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def on_done(op: pointer[Op]) -> cython.void:
    take_step(cast(Relay, op.owner), op)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def take_step(relay: Relay, done: pointer[Op]) -> cython.void:
    relay.hooks += 1
    relay.hooks_with_gil += PyGILState_Check()
    relay.hooks_in_owner += PyThread_get_thread_ident() == relay.owner
    envelope, op = relay.receive.recv.envelope, address(relay.send)
    if done != op and not done.error:
        reset(op, wire.USER)
        op.node.tag, op.nbytes, op.on_done = done.node.tag, done.nbytes, on_done
        op.send.header, op.send.header_size = header_of(envelope), envelope.header_size
        layout.start(address(op.cursor), address(relay.piece))
        post.post_send(relay.target, op, False)
        return
    free_envelope(envelope)
    relay.receive.recv.envelope, relay.error = NULL, done.error
    relay.left -= not done.error
    if relay.left and not done.error:
        receive_next(relay)
    else:
        relay.worker.signal()
