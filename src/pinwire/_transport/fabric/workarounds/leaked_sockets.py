"""Closes the sockets that libfabric's TCP providers leak.

A port that closes leaks each accepted socket on which no request has arrived yet. Such a socket has
the port's own address. It is closed after the domain, when the provider can no longer use it, and
only if its descriptor still refers to the same socket.
"""

import cython
from cython import NULL, address, cast, p_const_char, pointer, sizeof
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdlib import atoi
from cython.cimports.libc.string import memcmp
from cython.cimports.pinwire._transport.fabric.workarounds.leaked_sockets import (
    Suspect,
    closedir,
    getsockname,
    opendir,
    readdir,
    sockaddr,
    socklen_t,
)
from cython.cimports.pinwire._util.buffer import Buffer, extend, free_buffer
from cython.cimports.posix.stat import S_ISSOCK, fstat, struct_stat
from cython.cimports.posix.unistd import close


def find(suspects: pointer[Buffer], name: p_const_char, size: cython.size_t) -> cython.void:
    """Adds this process's sockets that are bound to `name`. The port must still be open."""
    folder = opendir(b"/proc/self/fd")
    if folder == NULL:
        return
    local = cython.declare(cython.char[128])
    addr = cast(pointer[sockaddr], address(local[0]))
    entry = readdir(folder)
    while entry != NULL:
        fd = -1 if entry.d_name[0] == b"." else atoi(entry.d_name)
        length: socklen_t = sizeof(local)
        # Read the inode first, because another thread may close and reuse the descriptor.
        inode = inode_of(fd)
        is_socket: cython.bint = inode and not getsockname(fd, addr, address(length))
        if is_socket and length == size and not memcmp(local, name, size):
            suspect = cast(pointer[Suspect], extend(suspects, sizeof(Suspect)))
            if suspect != NULL:
                suspect[0] = Suspect(fd, inode)
        entry = readdir(folder)
    closedir(folder)


def close_all(suspects: pointer[Buffer]) -> cython.void:
    each = cast(pointer[Suspect], suspects.data)
    for index in range(suspects.size // sizeof(Suspect)):
        if inode_of(each[index].fd) == each[index].inode:
            close(each[index].fd)
    free_buffer(suspects)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def inode_of(fd: cython.int) -> uint64_t:
    """Returns the inode of a socket, or 0 if `fd` is not one."""
    status = cython.declare(struct_stat)
    return 0 if fstat(fd, address(status)) or not S_ISSOCK(status.st_mode) else status.st_ino
