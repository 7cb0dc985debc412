"""A real seccomp filter, like a container runtime's, that makes chosen system calls fail."""

import _thread
import ctypes
import fcntl
import os
import platform
import struct
from contextlib import suppress

# Each call's number on x86-64 and on aarch64.
_NUMBERS = {
    "epoll_ctl": (233, 21),
    "memfd_create": (319, 279),
    "mlock": (149, 228),
    "mlock2": (325, 284),
    "pidfd_getfd": (438, 438),
    "pidfd_open": (434, 434),
    "prctl": (157, 167),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "ptrace": (101, 117),
    "seccomp": (317, 277),
    "userfaultfd": (323, 282),
}
# The column above, and the kernel's AUDIT_ARCH value.
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER_AT, _ARCH_AT = 0, 4
_ALLOW, _ERRNO, _NOTIFY = 0x7FFF0000, 0x00050000, 0x7FC00000
_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER, _FLAG_TSYNC, _FLAG_NEW_LISTENER, _FLAG_TSYNC_ESRCH = 1, 1, 8, 16
_IOCTL_RECEIVE, _IOCTL_SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1


def deny(errno_number, *syscall_names):
    """Make the named calls fail with `errno_number` in every thread and later child, for good."""
    _install(_ERRNO | errno_number, _FLAG_TSYNC, syscall_names)


def before_each(syscall_name, action, fork=None):
    """Holds each such call, in any thread, at the kernel's door until `action()` has returned.

    Where a call may be made under the GIL, pass `fork` to run the action in a child, and end that.
    """
    flags = _FLAG_TSYNC | _FLAG_TSYNC_ESRCH | _FLAG_NEW_LISTENER
    listener = _install(_NOTIFY, flags, [syscall_name])

    def supervise():
        while True:
            notice = bytearray(80)
            with suppress(FileNotFoundError, InterruptedError):  # a signal restarts the call
                fcntl.ioctl(listener, _IOCTL_RECEIVE, notice)
                action()
                fcntl.ioctl(listener, _IOCTL_SEND, notice[:8] + struct.pack("qiI", 0, 0, _CONTINUE))

    # Since Python 3.14 a `Thread` names itself by prctl, and might so wait for its own answer.
    return fork(supervise) if fork else _thread.start_new_thread(supervise, ())


def _install(verdict, flags, syscall_names):
    column, arch = _MACHINES[platform.machine()]
    steps = [(_LOAD, 0, 0, _ARCH_AT), (_JUMP_IF_EQUAL, 1, 0, arch), (_RETURN, 0, 0, _ALLOW)]
    steps.append((_LOAD, 0, 0, _NUMBER_AT))
    for name in syscall_names:
        steps.append((_JUMP_IF_EQUAL, 0, 1, _NUMBERS[name][column]))
        steps.append((_RETURN, 0, 0, verdict))
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    _call(_NUMBERS["prctl"][column], _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    return _call(_NUMBERS["seccomp"][column], _SET_MODE_FILTER, flags, ctypes.addressof(program))


def _call(*words):
    libc = ctypes.CDLL(None, use_errno=True)
    result = libc.syscall(*map(ctypes.c_long, words))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot install a seccomp filter: {os.strerror(code)}")
    return result
