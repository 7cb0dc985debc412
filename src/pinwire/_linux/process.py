"""What /proc says about another process."""

import cython
from cython import NULL, bint, p_const_char, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdio import snprintf
from cython.cimports.libc.stdlib import atoi
from cython.cimports.libc.string import strrchr
from cython.cimports.pinwire._linux.syscalls import O_CLOEXEC, closedir, opendir, readdir
from cython.cimports.posix import fcntl, unistd
from cython.cimports.posix.signal import kill


def proc_is_ours() -> bint:
    """False where /proc is missing, or numbers processes for another PID namespace."""
    text = cython.declare(cython.char[32])
    size = unistd.readlink("/proc/self", text, sizeof(text) - 1)
    text[max(size, 0)] = 0
    return atoi(text) == unistd.getpid()


def is_halted(pid: cython.int) -> bint:
    """True if every thread was seen stopped, asleep or dead, so that none is in a CMA copy."""
    path = cython.declare(cython.char[64])
    snprintf(path, sizeof(path), "/proc/%d/task", pid)
    folder = opendir(path)
    if folder == NULL:
        # A /proc mounted with hidepid hides live processes too, so ask with signal 0.
        return kill(pid, 0) != 0 and errno.errno == errno.ESRCH
    halted: bint = True
    entry = readdir(folder)
    while halted and entry != NULL:
        if entry.d_name[0] != ord("."):
            state = thread_state(pid, entry.d_name)
            halted = state != ord("R") and state != ord("D")
        entry = readdir(folder)
    closedir(folder)
    return halted


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def thread_state(pid: cython.int, thread: p_const_char) -> cython.char:
    """Returns the thread's state letter from /proc, or "R" (running) if it cannot be read."""
    text = cython.declare(cython.char[320])
    snprintf(text, sizeof(text), "/proc/%d/task/%s/stat", pid, thread)
    fd = fcntl.open(text, fcntl.O_RDONLY | O_CLOEXEC)
    if fd < 0:
        return ord("X") if errno.errno == errno.ENOENT else ord("R")
    size = unistd.read(fd, text, 128)
    unistd.close(fd)
    text[max(size, 0)] = 0
    name_end = strrchr(text, ord(")"))
    return ord("R") if name_end == NULL else name_end[2]
