"""Gives all the completion queues on verbs one socket pair, in place of a pair each.

The provider makes the pair so that `fi_cq_signal` can interrupt `fi_cq_sread`. pinwire calls
neither, but no attribute turns the pair off. So pinwire's private copy of libfabric gets its own
`socketpair` and `close`. If that cannot be done, each queue merely keeps its two descriptors.
"""

import cython
from cython import NULL, bint, cast, p_void
from cython.cimports.pinwire._linux.syscalls import pthread_atfork
from cython.cimports.pinwire._transport.fabric.workarounds.shared_signal import (
    close_unless_shared,
    pair,
    redirect,
    shared_socketpair,
)
from cython.cimports.posix.unistd import close


def install(inside: p_void) -> cython.void:
    """`inside` is any address in the private copy, which must not have started yet."""
    if redirect(inside, b"close", cast(p_void, close_unless_shared)):
        redirect(inside, b"socketpair", cast(p_void, shared_socketpair))


def share(on: bint) -> cython.void:
    """While this is on, this thread gets the shared pair. Call it after `library.enter`."""
    global is_sharing
    is_sharing = on


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_child() -> cython.void:
    """A child never touches its parent's queues, and may close any descriptor that it inherits."""
    end: cython.int
    for end in range(2):
        if pair[end] >= 0:
            close(pair[end])
        pair[end] = -1


pthread_atfork(NULL, NULL, in_child)
