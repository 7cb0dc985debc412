"""Distinguishes a silent host from a stopped process, whose kernel still answers.

The kernel probes an idle connection with keepalives, and a busy one with retransmissions and window
probes. Only keepalives give up soon enough, and TCP_USER_TIMEOUT would also end a connection to a
stopped reader. So this module times the silence itself.
"""

import socket

import cython
from cython import address, bint, pointer
from cython.cimports.libc.stdint import int64_t, uint32_t
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._linux.tcp import awaits_answer
from cython.cimports.pinwire._transport.stream.keepalive import Keepalive

from pinwire._util.interrupts import suppress

MIN_TIMEOUT = 2.0  # the kernel probes once a second at most
SAMPLING = 0.4  # the most seconds by which two checks, each on a progress tick, can delay detection
TCP_RTO_MAX_MS = 44


def start(silence: pointer[Keepalive], sock: object, peer_timeout: cython.double) -> cython.int:
    timeout = min(max(peer_timeout, MIN_TIMEOUT), 1e9)
    interval = int(min(max(timeout / 6, 1.0), 120.0))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, int(min(timeout / interval + 1, 127)))
    with suppress(OSError):  # before Linux 6.15 window probes back off to two minutes
        sock.setsockopt(socket.IPPROTO_TCP, TCP_RTO_MAX_MS, 1000 * interval)
    silence.timeout_ns = int((timeout - SAMPLING) * 1e9)
    silence.heard_at = silence.looked_at = now()
    return 0


def has_stopped(silence: pointer[Keepalive], fd: cython.int) -> bint:
    """Whether the host has been silent for too long, although the kernel has probed it."""
    time: int64_t = now()
    if time < silence.due_at:
        return False
    received: uint32_t = 0
    silent_ms: uint32_t = 0
    asking = awaits_answer(fd, address(received), address(silent_ms))
    if received != silence.received or not received:  # some sandboxes always report 0
        heard_at: int64_t = time - cython.cast(int64_t, silent_ms) * 1_000_000
        silence.received, silence.heard_at, silence.asked_at = (
            received,
            max(heard_at, silence.looked_at),
            0,
        )
    elif asking and not silence.asked_at:
        silence.asked_at = time
    # A system call for each of thousands of idle connections would add up, so checks are rare until
    # the silence has lasted a while.
    is_recent: bint = time - silence.heard_at < silence.timeout_ns // 2
    silence.looked_at, silence.due_at = time, time + silence.timeout_ns // (4 if is_recent else 32)
    if not silence.asked_at:
        return False
    return (
        time - silence.heard_at >= silence.timeout_ns
        and time - silence.asked_at >= silence.timeout_ns // 16
    )
