"""The channels that the progress thread serves, indexed by descriptor. The set has its own lock."""

import os

import cython
from cython import NULL, address, bint, cast, p_int, p_void, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.pinwire._linux import fork, syscalls
from cython.cimports.pinwire._linux.atomics import (
    Mutex,
    fence,
    load,
    load64,
    lock,
    store64,
    swap,
    unlock,
)
from cython.cimports.pinwire._memory.host import arenas, recv_pool
from cython.cimports.pinwire._protocol.channel import Channel, hold_slot, slot_holder
from cython.cimports.pinwire._protocol.progress import reaper
from cython.cimports.pinwire._protocol.progress.channel_set import KICKED, TICKING
from cython.cimports.pinwire._protocol.rndv.device_export import AUDIT_ON_TICK
from cython.cimports.pinwire._transport.link import CLOSED
from cython.cimports.pinwire._util.buffer import Buffer

epoll = -1
kicks = -1
guard = cython.declare(Mutex)
poll_guard = cython.declare(Mutex)
channels = cython.declare(Buffer)
count = cython.declare(cython.int, 0)
borrowed = cython.declare(uint64_t, 0)  # the channel that the thread is serving
is_awaited = cython.declare(uint32_t, 0)  # `unregister` sleeps until that changes


def reset() -> cython.int:
    """Creates an empty channel set, replacing any that was inherited through a fork."""
    global epoll, kicks, count, borrowed, poll_at
    fork.close_tracked(epoll)
    fork.close_tracked(kicks)
    epoll = kicks = -1
    guard.state = guard.waiters = channels.size = count = borrowed = poll_at = 0
    poll_guard.state = poll_guard.waiters = 0
    kicks = fork.close_on_fork(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
    epoll = syscalls.epoll_create1(syscalls.EPOLL_CLOEXEC)
    if epoll < 0 or syscalls.epoll_add(epoll, kicks):
        raise OSError(errno.errno, os.strerror(errno.errno))
    fork.close_on_fork(epoll)
    return 0


def register(channel: Channel) -> cython.int:
    """Adds a channel. The caller keeps it alive until `unregister` has returned."""
    global count
    lock(address(guard))
    error = errno.ENOMEM
    if hold_slot(address(channels), channel.link.descriptor, cast(p_void, channel)):
        channel.async_armed = channel.is_unread = channel.remote != 0
        channel.link.register(epoll)
        error = errno.errno if syscalls.epoll_add(epoll, channel.link.descriptor) else 0
        if error:
            hold_slot(address(channels), channel.link.descriptor, NULL)
    if not error:
        count += 1
        if count == 1:
            recv_pool.set_recycling(True)
            syscalls.eventfd_write(kicks, 1)  # the thread starts to tick
    unlock(address(guard))
    if error:
        raise OSError(error, f"cannot watch a connection: {os.strerror(error)}")
    if channel.link.was_called:  # while the link was being made
        kick(channel)
    return 0


def add_event_fd(channel: Channel) -> cython.int:
    """Serves the channel whenever its link signals `event_fd`, too. Returns 0 or an errno."""
    failed = syscalls.epoll_add_as(epoll, channel.link.event_fd, channel.link.descriptor)
    return errno.errno if failed else 0


def unregister(channel: Channel) -> cython.void:
    """Removes a channel, and waits until the thread has left it. Call it without the lock."""
    global count
    lock(address(guard))
    hold_slot(address(channels), channel.link.descriptor, NULL)
    syscalls.epoll_remove(epoll, channel.link.descriptor)
    if channel.ready.is_open and not channel.remote:
        syscalls.epoll_remove(epoll, channel.link.event_fd)
    count -= 1
    if count == 0:
        recv_pool.set_recycling(False)
    unlock(address(guard))
    while load64(address(borrowed)) == cast(uint64_t, cast(p_void, channel)):
        swap(address(is_awaited), 1)
        fence()  # either we see that the thread has left, or `end_borrow` sees us
        if load64(address(borrowed)) == cast(uint64_t, cast(p_void, channel)):
            syscalls.futex_block(address(is_awaited), 1)


def kick(channel: Channel) -> cython.void:
    """Asks this process's own thread to serve the channel."""
    if not swap(address(channel.kicked), 1):
        syscalls.eventfd_write(kicks, 1)


def kick_after(channel: Channel, ns: int64_t) -> cython.void:
    """Asks the thread to serve the channel within that time."""
    due: uint64_t = syscalls.now() + ns
    swap(address(channel.devices.polled), 1)
    lock(address(poll_guard))
    sooner: bint = not poll_at or due < poll_at
    if sooner:
        store64(address(poll_at), due)
    unlock(address(poll_guard))
    if sooner:
        syscalls.eventfd_write(kicks, 1)


def take_poll(time: int64_t) -> bint:
    """True, once, when the time that `kick_after` set has come."""
    lock(address(poll_guard))
    due: bint = 0 < poll_at <= cast(uint64_t, time)
    if due:
        store64(address(poll_at), 0)
    unlock(address(poll_guard))
    return due


def is_empty() -> bint:
    return count == 0


def borrow(descriptor: cython.int) -> p_void:
    """Returns the descriptor's channel, or NULL. The channel stays alive until `end_borrow`."""
    lock(address(guard))
    channel = slot_holder(address(channels), descriptor)
    store64(address(borrowed), cast(uint64_t, channel))
    unlock(address(guard))
    return channel


def borrow_due(descriptor: p_int, which: cython.int) -> p_void:
    """Borrows the next channel, from `descriptor` on, that is due to be served."""
    found: p_void = NULL
    lock(address(guard))
    while found == NULL and descriptor[0] * sizeof(p_void) < channels.size:
        channel = slot_holder(address(channels), descriptor[0])
        descriptor[0] += 1
        if channel != NULL and is_due(cast(Channel, channel), which):
            found = channel
    store64(address(borrowed), cast(uint64_t, found))
    unlock(address(guard))
    return found


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_due(channel: Channel, which: cython.int) -> bint:
    if load(address(channel.kicked)):
        return True
    if which != KICKED and load(address(channel.devices.polled)):
        swap(address(channel.devices.polled), 0)
        return True
    if which == TICKING and channel.retired != NULL:
        reaper.call()
    if which != TICKING or channel.error:
        return False
    if channel.link.peer_state() >= CLOSED:
        return True
    if channel.remote:
        channel.link.tick()
        return not channel.async_armed and not load(address(channel.waiters))
    if channel.devices.exported.size:
        channel.devices.audit_due = AUDIT_ON_TICK
        return True
    if channel.sending.borrower == NULL:
        return False
    lock(address(arenas.guard))
    has_freed: bint = channel.sending.borrower != NULL and channel.sending.borrower.has_freed
    unlock(address(arenas.guard))
    return has_freed


def end_borrow() -> cython.void:
    store64(address(borrowed), 0)
    fence()
    if load(address(is_awaited)):
        swap(address(is_awaited), 0)
        syscalls.futex_wake(address(is_awaited))
