"""The sending half of a socket: frames gather in one buffer, and leave in one system call."""

import cython
from cython import NULL, address, cast, p_char, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memmove
from cython.cimports.pinwire._linux import syscalls, tcp
from cython.cimports.pinwire._transport.stream.framing import Prefix, footprint
from cython.cimports.pinwire._transport.stream.send_buffer import (
    MAX_PARTS,
    OUT_CAPACITY,
    SendBuffer,
    room_for,
    unsent,
)
from cython.cimports.posix.uio import iovec


def reserve(buffer: pointer[SendBuffer], size: uint32_t, limit: uint32_t) -> p_char:
    """Returns room for a frame, or NULL if more than `limit` bytes would then be unsent."""
    needed = room_for(size)
    if unsent(buffer) + needed > limit:
        drain(buffer)
    if buffer.error or unsent(buffer) + needed > limit:
        return NULL
    if buffer.tail + needed > OUT_CAPACITY:
        gap: uint32_t = buffer.head - buffer.head % 8
        memmove(buffer.data, buffer.data + gap, buffer.tail - gap)
        buffer.head -= gap
        buffer.tail -= gap
    return buffer.data + buffer.tail + sizeof(Prefix)


def commit(buffer: pointer[SendBuffer], prefix: Prefix) -> cython.void:
    cast(pointer[Prefix], buffer.data + buffer.tail)[0] = prefix
    buffer.tail += footprint(prefix)


def drain(buffer: pointer[SendBuffer]) -> cython.void:
    if buffer.error or not unsent(buffer):
        return
    flags: cython.int = syscalls.MSG_DONTWAIT | syscalls.MSG_NOSIGNAL
    run = iovec(buffer.data + buffer.head, unsent(buffer))
    sent: int64_t
    if buffer.layer == NULL:
        sent = syscalls.send(buffer.fd, run.iov_base, run.iov_len, flags)
    else:
        sent = buffer.layer.send(buffer.layer, address(run), 1)
    if sent < 0:
        note_failure(buffer)
    elif sent < unsent(buffer):
        buffer.head += sent
    else:
        buffer.head = buffer.tail = 0


def send_zcopy(buffer: pointer[SendBuffer], runs: pointer[iovec], count: uint64_t) -> cython.void:
    """Sends the buffer and then the runs, and buffers what the kernel does not take.

    The caller must have reserved room for all the runs.
    """
    parts = cython.declare(iovec[MAX_PARTS])
    parts[0] = iovec(buffer.data + buffer.head, unsent(buffer))
    memcpy(parts + 1, runs, count * sizeof(iovec))
    sent: int64_t
    if buffer.layer == NULL:
        sent = tcp.send_runs(buffer.fd, parts, count + 1)
    else:
        sent = buffer.layer.send(buffer.layer, parts, count + 1)
    if sent < 0:
        note_failure(buffer)
        sent = 0
    buffer.head += sent
    for index in range(count):
        length: uint32_t = runs[index].iov_len
        if buffer.head < buffer.tail + length and not buffer.error:
            taken: uint32_t = buffer.head - buffer.tail if buffer.head > buffer.tail else 0
            rest = cast(p_char, runs[index].iov_base) + taken
            memcpy(buffer.data + buffer.tail + taken, rest, length - taken)
        buffer.tail += length
    if not unsent(buffer):
        buffer.head = buffer.tail = 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def note_failure(buffer: pointer[SendBuffer]) -> cython.void:
    if errno.errno != errno.EAGAIN and errno.errno != errno.EINTR:
        buffer.error = errno.errno
        # Our reader gets what has arrived, and then end of file.
        tcp.shutdown(buffer.fd, tcp.SHUT_RDWR)
