"""Asks the kernel which process and user are at the other end of a Unix socket."""

import socket
import struct
from pathlib import Path

from pinwire._util.interrupts import reraise_interrupt, suppress

_CREDENTIALS = struct.Struct("iII")


def peer_ids(sock: socket.socket) -> tuple[int, int]:
    """The peer's pid, which is 0 outside this PID namespace, and its uid."""
    packed = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(packed)
    return pid, uid


def may_be_anyone(uid: int) -> bool:
    """Whether `uid` is the overflow uid, which stands for every user unmapped in this namespace."""
    overflow = 65534
    with suppress(OSError, ValueError):
        overflow = int(Path("/proc/sys/kernel/overflowuid").read_text())
    return uid == overflow and not maps_every_user()


def maps_every_user() -> bool:
    """Whether this user namespace maps every uid, as the initial one does. False if unknown."""
    try:
        return Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]
    except OSError as error:
        reraise_interrupt(error)
        return False
