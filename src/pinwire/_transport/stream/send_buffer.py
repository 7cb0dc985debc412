"""The sending half of a socket: frames gather in one buffer, and leave in one system call."""

import cython
from cython import NULL, cast, p_char, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memmove
from cython.cimports.pinwire._linux import syscalls, tcp
from cython.cimports.pinwire._transport.stream.framing import Prefix, footprint
from cython.cimports.pinwire._transport.stream.send_buffer import (
    MOST_PARTS,
    OUT_CAPACITY,
    Outflow,
    room_for,
    unsent,
)
from cython.cimports.posix.uio import iovec


def reserve(flow: pointer[Outflow], size: uint32_t, limit: uint32_t) -> p_char:
    """Room for a frame, unless more than `limit` bytes would then be unsent."""
    needed = room_for(size)
    if unsent(flow) + needed > limit:
        drain(flow)
    if flow.error or unsent(flow) + needed > limit:
        return NULL
    if flow.tail + needed > OUT_CAPACITY:
        gap: uint32_t = flow.head - flow.head % 8
        memmove(flow.data, flow.data + gap, flow.tail - gap)
        flow.head -= gap
        flow.tail -= gap
    return flow.data + flow.tail + sizeof(Prefix)


def commit(flow: pointer[Outflow], prefix: Prefix) -> cython.void:
    cast(pointer[Prefix], flow.data + flow.tail)[0] = prefix
    flow.tail += footprint(prefix)


def drain(flow: pointer[Outflow]) -> cython.void:
    if flow.error or not unsent(flow):
        return
    flags: cython.int = syscalls.MSG_DONTWAIT | syscalls.MSG_NOSIGNAL
    sent = syscalls.send(flow.fd, flow.data + flow.head, unsent(flow), flags)
    if sent < 0:
        note_failure(flow)
    elif sent < unsent(flow):
        flow.head += sent
    else:
        flow.head = flow.tail = 0


def pour(flow: pointer[Outflow], runs: pointer[iovec], count: uint64_t) -> cython.void:
    """Sends the runs behind the buffer, which has room for those that the kernel does not take."""
    parts = cython.declare(iovec[MOST_PARTS])
    parts[0] = iovec(flow.data + flow.head, unsent(flow))
    memcpy(parts + 1, runs, count * sizeof(iovec))
    sent: int64_t = tcp.send_runs(flow.fd, parts, count + 1)
    if sent < 0:
        note_failure(flow)
        sent = 0
    flow.head += sent
    for index in range(count):
        length: uint32_t = runs[index].iov_len
        if flow.head < flow.tail + length and not flow.error:
            taken: uint32_t = flow.head - flow.tail if flow.head > flow.tail else 0
            rest = cast(p_char, runs[index].iov_base) + taken
            memcpy(flow.data + flow.tail + taken, rest, length - taken)
        flow.tail += length
    if not unsent(flow):
        flow.head = flow.tail = 0


def note_failure(flow: pointer[Outflow]) -> cython.void:
    if errno.errno != errno.EAGAIN and errno.errno != errno.EINTR:
        flow.error = errno.errno
        tcp.shutdown(flow.fd, tcp.SHUT_RDWR)  # the reader gets what has come, and then the end
