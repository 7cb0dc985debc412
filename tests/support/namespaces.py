"""Real namespaces, as a container has. Each function is for a freshly forked child."""

import ctypes
import os
import signal
from pathlib import Path

from support.peers import Child

MOUNT, USER, PID, NETWORK = 0x20000, 0x10000000, 0x20000000, 0x40000000
_PRIVATE_TREE = 0x44000  # MS_REC | MS_PRIVATE
_PR_SET_PDEATHSIG = 1

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result, what):
    if result != 0:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


def unshare(kinds):
    """A user who is not root gets the right to from a user namespace."""
    uid, gid = os.geteuid(), os.getegid()
    if uid != 0:
        kinds |= USER
    _check(_libc.unshare(kinds), "unshare")
    if kinds & USER:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    if kinds & MOUNT:
        _check(_libc.mount(None, b"/", None, ctypes.c_ulong(_PRIVATE_TREE), None), "mount")


def private_dev_shm(size):
    unshare(MOUNT)
    options = f"size={size}".encode()
    _check(_libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", ctypes.c_ulong(0), options), "mount")


def as_pid_one(function, *args, own_proc=True, also=0):
    """Runs the function as the first process of a new PID namespace, and waits for it."""

    def first():
        _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        assert os.getpid() == 1
        if own_proc:
            _check(_libc.mount(b"proc", b"/proc", b"proc", ctypes.c_ulong(0xE), None), "mount")
        function(*args)

    unshare(PID | MOUNT | also)
    Child(first).finish()


def become_unmapped():
    """Enters a user namespace in which every user, this one included, appears as nobody."""
    _check(_libc.unshare(USER), "unshare")


def become_stranger():
    """Takes another uid. Only root can, so anyone else becomes a user that cannot be told."""
    if os.geteuid() == 0:
        os.setgroups([])
        os.setresgid(54321, 54321, 54321)
        os.setresuid(54321, 54321, 54321)
    else:
        become_unmapped()
