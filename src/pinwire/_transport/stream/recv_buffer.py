"""The receiving half of a socket. The peer's fate takes effect behind its last whole frame."""

import cython
from cython import NULL, address, bint, p_char, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memmove
from cython.cimports.pinwire._linux import syscalls, tcp
from cython.cimports.pinwire._linux.atomics import load, store
from cython.cimports.pinwire._transport.link import (
    BULK,
    CLOSED,
    CLOSING,
    FRAME_ALIGNMENT,
    GARBLED,
    LANES,
    LOST,
)
from cython.cimports.pinwire._transport.stream.framing import FATE, MOST_POURED, Prefix, footprint
from cython.cimports.pinwire._transport.stream.recv_buffer import (
    IN_CAPACITY,
    LONG_READ,
    SHORT_READ,
    Inflow,
)
from cython.cimports.posix.uio import iovec


def next_frame(flow: pointer[Inflow]) -> p_char:
    """The frame that `flow.prefix` describes, or NULL."""
    while not (flow.ready or flow.unpoured) and flow.fate < CLOSED and load(address(flow.readable)):
        fill(flow)
        parse(flow)
    if flow.unpoured:
        return flow.poured_frame if flow.ready or load(address(flow.readable)) else NULL
    return flow.data + flow.head + sizeof(Prefix) if flow.ready else NULL


def consume(flow: pointer[Inflow]) -> cython.void:
    flow.head += footprint(flow.prefix)
    flow.after_pour = False
    parse(flow)


def parse(flow: pointer[Inflow]) -> cython.void:
    """Finds what is at the head of the buffer."""
    ready: bint = False
    while flow.fate < CLOSED and not flow.unpoured and flow.tail - flow.head >= sizeof(Prefix):
        memcpy(address(flow.prefix), flow.data + flow.head, sizeof(Prefix))
        prefix = flow.prefix
        if not is_sound(prefix):
            store(address(flow.fate), GARBLED)
        elif flow.tail - flow.head < footprint(prefix):
            break
        elif prefix.kind < LANES and not prefix.poured:
            ready = True
            break
        else:
            if prefix.poured:
                memcpy(flow.poured_frame, flow.data + flow.head + sizeof(Prefix), FRAME_ALIGNMENT)
                flow.unpoured, flow.after_pour = prefix.poured, True
            else:
                store(address(flow.fate), prefix.kind - FATE)
            flow.head += footprint(prefix)
    ready |= flow.unpoured != 0 and flow.head < flow.tail
    if flow.ended and not ready and flow.fate < CLOSED:
        flow.unpoured = 0
        store(address(flow.fate), LOST)
    if flow.fate == CLOSED:
        tcp.shutdown(flow.fd, tcp.SHUT_WR)  # the acknowledgement that the peer's `close` awaits
    store(address(flow.ready), ready)


def is_sound(prefix: Prefix) -> bint:
    if prefix.poured:
        fits: bint = prefix.size == FRAME_ALIGNMENT and prefix.poured <= MOST_POURED
        return fits and prefix.kind == BULK
    if prefix.kind < LANES:
        return prefix.size >= 8
    return prefix.size == 0 and FATE + CLOSING <= prefix.kind <= FATE + LOST


def fill(flow: pointer[Inflow]) -> cython.void:
    if flow.head:
        memmove(flow.data, flow.data + flow.head, flow.tail - flow.head)
        flow.head, flow.tail = 0, flow.tail - flow.head
    room: uint32_t = SHORT_READ if flow.after_pour else LONG_READ
    room = min(room, IN_CAPACITY - flow.tail)
    size = syscalls.recv(flow.fd, flow.data + flow.tail, room, syscalls.MSG_DONTWAIT)
    flow.tail += outcome_of(flow, size, room)


def take_poured(flow: pointer[Inflow], runs: pointer[iovec], count: uint64_t) -> uint64_t:
    wanted: uint64_t = 0
    size: uint64_t = 0
    for index in range(count):
        wanted += runs[index].iov_len
        part: uint32_t = min(runs[index].iov_len, flow.tail - flow.head)
        if part:
            memcpy(runs[index].iov_base, flow.data + flow.head, part)
        flow.head += part
        size += part
    if not size:
        size = outcome_of(flow, tcp.receive_runs(flow.fd, runs, count), wanted)
    flow.unpoured -= size
    parse(flow)
    return size


def discard(flow: pointer[Inflow]) -> cython.void:
    """Reads and drops what has come. A socket that closes on unread bytes drops its own, too."""
    flow.head = flow.tail = flow.unpoured = flow.ready = 0
    for _ in range(64):
        size = syscalls.recv(flow.fd, flow.data, IN_CAPACITY, syscalls.MSG_DONTWAIT)
        if not outcome_of(flow, size, IN_CAPACITY):
            return


def outcome_of(flow: pointer[Inflow], size: int64_t, wanted: uint64_t) -> uint64_t:
    """The bytes that a read gave. A short one has emptied the kernel's queue."""
    if size < 0 and errno.errno != errno.EAGAIN and errno.errno != errno.EINTR:
        flow.ended, flow.error = True, errno.errno
    flow.ended |= size == 0
    if size < 0 or wanted > cython.cast(uint64_t, size):
        store(address(flow.readable), False)
    return max(size, 0)
