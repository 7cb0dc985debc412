"""Who is at the other end of a Unix socket, according to the kernel."""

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
    """Every user that this user namespace does not map appears as the one overflow uid."""
    overflow = 65534
    with suppress(OSError, ValueError):
        overflow = int(Path("/proc/sys/kernel/overflowuid").read_text())
    return uid == overflow and not maps_every_user()


def maps_every_user() -> bool:
    """Whether this user namespace does, as the first one does. False if that cannot be told."""
    try:
        return Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]
    except OSError as error:
        reraise_interrupt(error)
        return False
