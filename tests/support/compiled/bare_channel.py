"""A channel with no codec, no thread and no kernel, over a link that is written in Python."""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, size_t
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.pinwire._linux.atomics import lock
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._protocol import close, post, wire
from cython.cimports.pinwire._protocol import op as ops
from cython.cimports.pinwire._protocol.channel import Channel, free_envelope, unlock_channel
from cython.cimports.pinwire._protocol.match_queue import Selector, Tag
from cython.cimports.pinwire._protocol.op import Envelope, Op
from cython.cimports.pinwire._protocol.progress import engine
from cython.cimports.pinwire._transport import link
from cython.cimports.pinwire._transport.link import Lane, Link, PeerState, RndvOutcome

MESSAGES, CONTROL, BULK = link.MESSAGES, link.CONTROL, link.BULK
OPEN, CLOSED, LOST = link.OPEN, link.CLOSED, link.LOST
RESULTS = {
    ops.OK: "ok",
    ops.CANCELLED: "cancelled",
    ops.CLOSED_HERE: "closed",
    ops.PEER_CLOSED: "peer closed",
    ops.PEER_LOST: "peer lost",
}


@cython.cclass
class PythonLink(Link):
    """Passes each call to a `support.memory_link.Half`."""

    def reserve(self, lane: Lane, size: uint32_t) -> p_char:
        with cython.gil:
            if not self.half.has_room(lane, size):
                return NULL
        return self.frame

    def commit(self, lane: Lane, size: uint32_t) -> cython.void:
        with cython.gil:
            self.half.commit(lane, self.frame[:size])

    def peek(self, lane: Lane, size: pointer[uint32_t]) -> p_char:
        with cython.gil:
            frame = self.half.peek(lane)
            if frame is None:
                return NULL
            size[0] = len(frame)
            return cast(p_char, cast(bytes, frame))

    def consume(self, lane: Lane, size: uint32_t) -> cython.void:
        with cython.gil:
            self.half.consume(lane)

    def peer_state(self) -> PeerState:
        with cython.gil:
            return self.half.peer_state()

    def refresh(self) -> PeerState:
        return self.peer_state()

    def announce(self, peer_state: PeerState) -> cython.void:
        with cython.gil:
            self.half.announce(peer_state)

    def open_rndv(self, slot: uint32_t, id: uint32_t) -> cython.void:
        with cython.gil:
            self.half.slots[slot] = id, link.UNDECIDED

    def is_rndv_open(self, slot: uint32_t, id: uint32_t) -> bint:
        with cython.gil:
            return not self.is_local or self.half.peer.slots[slot] == (id, link.UNDECIDED)

    def resolve(
        self, ours: bint, slot: uint32_t, id: uint32_t, outcome: RndvOutcome
    ) -> RndvOutcome:
        if not self.is_local:
            return outcome
        with cython.gil:
            slots = self.half.slots if ours else self.half.peer.slots
            if slots[slot] == (id, link.UNDECIDED):
                slots[slot] = id, outcome
            return slots[slot][1] if slots[slot][0] == id else link.WITHDRAWN


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def place(op: pointer[Op], envelope: pointer[Envelope], max_kept: uint64_t) -> cython.int:
    layout.start(address(op.cursor), op.cursor.first)
    return ops.OK


@cython.cclass
class BareRequest:
    def __init__(self, array):
        self.array, self.op.nbytes = array, array.nbytes
        start: size_t = array.ctypes.data
        layout.set_flat(address(self.piece), cast(p_char, start), array.nbytes)
        layout.start(address(self.op.cursor), address(self.piece))

    def __dealloc__(self):
        free_envelope(self.op.recv.envelope)

    @property
    def result(self):
        """None until it has finished."""
        return RESULTS.get(self.op.error, self.op.error) if self.op.state == ops.FINISHED else None

    @property
    def nbytes(self):
        return self.op.nbytes


@cython.cclass
class BareChannel(Channel):
    def __init__(self, half, is_local, eager_limit, max_queued):
        python_link = PythonLink()
        python_link.half, python_link.is_local = half, is_local
        self.link, self.remote = python_link, 0 if is_local else ops.VIA_SOCKET
        self.settings.eager_limit, self.settings.cma = eager_limit, wire.CMA_OFF
        self.settings.max_queued = self.settings.peer_max_queued = max_queued
        self.sending.credit, self.requests = max_queued, []
        self.kicked = True  # so that it never asks for the progress thread

    def send(self, array, tag, sync=False):
        request = BareRequest(array)
        self.requests.append(request)
        request.op.node.tag, request.op.send.sync = Tag(tag, 0), sync
        request.op.send.header, request.op.send.header_size = b"a header", 8
        post.post_send(self, address(request.op), True)
        return request

    def recv(self, array, tag):
        request = BareRequest(array)
        self.requests.append(request)
        request.op.recv.selector = Selector(Tag(tag, 0), Tag(~cast(uint64_t, 0), 0xFFFFFFFF))
        request.op.recv.place = place
        post.post_receive(self, address(request.op), NULL, True)
        return request

    def cancel(self, request: BareRequest):
        return post.withdraw(self, address(request.op))

    def progress(self):
        lock(address(self.mutex))
        engine.progress(self, NULL, engine.HEAVY)
        unlock_channel(self)

    def stop_receiving(self):
        close.stop_receiving(self)

    def reject(self):
        post.reject(self, b"what the test says")

    def end_stream(self):
        close.part(self, 0)

    @property
    def state(self):
        return {
            "pending": self.pending,
            "error": RESULTS.get(self.error, self.error),
            "credit": self.sending.credit,
            "owed": self.receiving.owed,
            "charged": self.receiving.charged,
        }
