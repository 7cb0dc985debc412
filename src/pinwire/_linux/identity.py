"""Who is at the other end of a Unix socket, according to the kernel."""

import socket
import struct
from contextlib import suppress
from pathlib import Path

_CREDENTIALS = struct.Struct("iII")


def peer_ids(sock: socket.socket) -> tuple[int, int]:
    """The peer's pid, which is 0 outside this PID namespace, and its uid."""
    packed = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(packed)
    return pid, uid


def may_be_anyone(uid: int) -> bool:
    """Every user that this user namespace does not map appears as the one overflow uid."""
    overflow, mapped = 65534, []
    with suppress(OSError, ValueError):
        overflow = int(Path("/proc/sys/kernel/overflowuid").read_text())
    if uid != overflow:
        return False
    with suppress(OSError):
        mapped = Path("/proc/self/uid_map").read_text().split()
    return mapped != ["0", "0", "4294967295"]
