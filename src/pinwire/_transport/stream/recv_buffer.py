"""The receive buffer of a stream. A new peer state takes effect after the frames before it."""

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
from cython.cimports.pinwire._transport.stream.framing import (
    MAX_ZCOPY,
    PEER_STATE,
    Prefix,
    footprint,
)
from cython.cimports.pinwire._transport.stream.recv_buffer import (
    IN_CAPACITY,
    LONG_READ,
    SHORT_READ,
    RecvBuffer,
)
from cython.cimports.posix.uio import iovec


def next_frame(buffer: pointer[RecvBuffer]) -> p_char:
    """Returns the next frame, which `buffer.prefix` describes, or NULL."""
    while (
        not (buffer.ready or buffer.zcopy_left)
        and buffer.peer_state < CLOSED
        and load(address(buffer.readable))
    ):
        fill(buffer)
        parse(buffer)
    if buffer.zcopy_left:
        return buffer.zcopy_frame if buffer.ready or load(address(buffer.readable)) else NULL
    return buffer.data + buffer.head + sizeof(Prefix) if buffer.ready else NULL


def consume(buffer: pointer[RecvBuffer]) -> cython.void:
    buffer.head += footprint(buffer.prefix)
    buffer.expects_zcopy = False
    parse(buffer)


def parse(buffer: pointer[RecvBuffer]) -> cython.void:
    """Parses the prefix at the head of the buffer, and applies any change of peer state."""
    ready: bint = False
    while (
        buffer.peer_state < CLOSED
        and not buffer.zcopy_left
        and buffer.tail - buffer.head >= sizeof(Prefix)
    ):
        memcpy(address(buffer.prefix), buffer.data + buffer.head, sizeof(Prefix))
        prefix = buffer.prefix
        if not is_sound(prefix):
            store(address(buffer.peer_state), GARBLED)
        elif buffer.tail - buffer.head < footprint(prefix):
            break
        elif prefix.kind < LANES and not prefix.zcopy_bytes:
            ready = True
            break
        else:
            if prefix.zcopy_bytes:
                memcpy(
                    buffer.zcopy_frame, buffer.data + buffer.head + sizeof(Prefix), FRAME_ALIGNMENT
                )
                buffer.zcopy_left, buffer.expects_zcopy = prefix.zcopy_bytes, True
            else:
                store(address(buffer.peer_state), prefix.kind - PEER_STATE)
            buffer.head += footprint(prefix)
    ready |= buffer.zcopy_left != 0 and buffer.head < buffer.tail
    if buffer.ended and not ready and buffer.peer_state < CLOSED:
        buffer.zcopy_left = 0
        store(address(buffer.peer_state), GARBLED if buffer.error == errno.EBADMSG else LOST)
    if buffer.peer_state >= CLOSED:
        store(address(buffer.in_layer), False)  # nothing more is read
        if buffer.peer_state == CLOSED:
            tcp.shutdown(buffer.fd, tcp.SHUT_WR)  # the peer's `close` awaits this acknowledgement
    store(address(buffer.ready), ready)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_sound(prefix: Prefix) -> bint:
    if prefix.zcopy_bytes:
        fits: bint = prefix.size == FRAME_ALIGNMENT and prefix.zcopy_bytes <= MAX_ZCOPY
        return fits and prefix.kind == BULK
    if prefix.kind < LANES:
        return prefix.size >= 8
    return prefix.size == 0 and PEER_STATE + CLOSING <= prefix.kind <= PEER_STATE + LOST


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def fill(buffer: pointer[RecvBuffer]) -> cython.void:
    if buffer.head:
        memmove(buffer.data, buffer.data + buffer.head, buffer.tail - buffer.head)
        buffer.head, buffer.tail = 0, buffer.tail - buffer.head
    room: uint32_t = SHORT_READ if buffer.expects_zcopy else LONG_READ
    room = min(room, IN_CAPACITY - buffer.tail)
    run = iovec(buffer.data + buffer.tail, room)
    if buffer.layer == NULL:
        size = syscalls.recv(buffer.fd, run.iov_base, room, syscalls.MSG_DONTWAIT)
        buffer.tail += outcome_of(buffer, size, room)
    else:
        buffer.tail += read_layer(buffer, address(run), 1, room)


def recv_zcopy(buffer: pointer[RecvBuffer], runs: pointer[iovec], count: uint64_t) -> uint64_t:
    wanted: uint64_t = 0
    size: uint64_t = 0
    for index in range(count):
        wanted += runs[index].iov_len
        part: uint32_t = min(runs[index].iov_len, buffer.tail - buffer.head)
        if part:
            memcpy(runs[index].iov_base, buffer.data + buffer.head, part)
        buffer.head += part
        size += part
    if not size and buffer.layer == NULL:
        size = outcome_of(buffer, tcp.receive_runs(buffer.fd, runs, count), wanted)
    elif not size:
        size = read_layer(buffer, runs, count, wanted)
    buffer.zcopy_left -= size
    parse(buffer)
    return size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def read_layer(
    buffer: pointer[RecvBuffer], runs: pointer[iovec], count: uint64_t, wanted: uint64_t
) -> uint64_t:
    size = outcome_of(buffer, buffer.layer.recv(buffer.layer, runs, count), wanted)
    store(address(buffer.in_layer), buffer.layer.has_input)
    if buffer.layer.has_input:
        store(address(buffer.readable), True)
    return size


def discard(buffer: pointer[RecvBuffer]) -> cython.void:
    """Reads and drops pending input, since closing with unread bytes also drops unsent ones."""
    buffer.head = buffer.tail = buffer.zcopy_left = buffer.ready = buffer.in_layer = 0
    for _ in range(64):
        size = syscalls.recv(buffer.fd, buffer.data, IN_CAPACITY, syscalls.MSG_DONTWAIT)
        if not outcome_of(buffer, size, IN_CAPACITY):
            return


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def outcome_of(buffer: pointer[RecvBuffer], size: int64_t, wanted: uint64_t) -> uint64_t:
    """Records a read's result and returns its size. A short read has emptied the kernel's queue."""
    if size < 0 and errno.errno != errno.EAGAIN and errno.errno != errno.EINTR:
        buffer.ended, buffer.error = True, errno.errno
    buffer.ended |= size == 0
    if size < 0 or wanted > cython.cast(uint64_t, size):
        store(address(buffer.readable), False)
    return max(size, 0)
