"""Gives the tests the calls that a Python built on an old system lacks, as conda-forge's does.

pinwire must not need them, which `promises/test_surroundings.py` checks in a new interpreter.
"""

import ctypes
import fcntl
import os
import signal

_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # the same on x86-64 and aarch64


def _call(name, *arguments):
    result = getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _syscall(*words):
    return _call("syscall", *map(ctypes.c_long, words))


def _send_signal(pidfd, number, details=None, flags=0):
    _syscall(_PIDFD_SEND_SIGNAL, pidfd, number, 0, flags)


CALLS = {
    os: {
        "MFD_CLOEXEC": 1,
        "MFD_ALLOW_SEALING": 2,
        "memfd_create": lambda name, flags=1: _call("memfd_create", name.encode(), flags),
        "pidfd_open": lambda pid, flags=0: _syscall(_PIDFD_OPEN, pid, flags),
    },
    fcntl: {"F_ADD_SEALS": 1033, "F_SEAL_SHRINK": 2, "F_SEAL_GROW": 4, "F_SEAL_WRITE": 8},
    signal: {"pidfd_send_signal": _send_signal},
}


def fill_in():
    for module, calls in CALLS.items():
        for name, value in calls.items():
            vars(module).setdefault(name, value)
