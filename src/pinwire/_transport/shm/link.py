"""The shared-memory transport: three rings each way, and a Unix socket beside them.

The socket carries one greeting from each side, with its liveness page and the pid that the kernel
attaches. After that, each byte on the socket either passes a descriptor or just wakes the peer's
progress thread.
"""

import socket
from collections.abc import Mapping

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memmove
from cython.cimports.pinwire._linux import fork, liveness, syscalls
from cython.cimports.pinwire._linux.atomics import (
    fence,
    load,
    prefetch_for_write,
    replace,
    set_bits,
    store,
    swap,
)
from cython.cimports.pinwire._transport.link import (
    BULK,
    CLOSED,
    CONTROL,
    GARBLED,
    LANES,
    LOST,
    MESSAGES,
    OPEN,
    WITHDRAWN,
    CmaOps,
    Lane,
    Link,
    PeerState,
    RndvOutcome,
)
from cython.cimports.pinwire._transport.shm import cma, ring
from cython.cimports.pinwire._transport.shm.link import (
    MAX_PASSED,
    PASSING,
    SLEEPING,
    WAITING,
    WATCHING,
)
from cython.cimports.pinwire._transport.shm.ring import Ring
from cython.cimports.pinwire._transport.shm.segment import End, Side
from cython.cimports.pinwire._util.buffer import extend, free_buffer
from cython.cimports.pinwire._util.fault import FaultInjector, fires, load_injector
from cython.cimports.posix.mman import munmap
from cython.cimports.posix.uio import iovec
from cython.cimports.posix.unistd import close, getpid

from pinwire._faults import Fault


@cython.final
@cython.cclass
class ShmLink(Link):
    def __init__(self, end: End, faults: Mapping[str, Fault], pid: cython.int = 0) -> None:
        """Takes over a claimed end. This process's liveness page must be held.

        `pid` is the peer's, if a handshake has shown it. It stands in until the greeting comes.
        """
        self.expected_pid = pid
        self.name, self.is_local, self.keeps_reserved = "shm", True, True
        absent = FaultInjector(0, 0, 0)
        load_injector(address(absent), faults.get("cma_notavail"))
        load_injector(address(self.peer.errors), faults.get("cma_err"))
        load_injector(address(self.full_ring), faults.get("ring_full"))
        if fires(address(absent)):
            self.peer.probed, self.peer.obstacle = True, errno.ENOSYS

        end.socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        rights = (
            socket.SOL_SOCKET,
            socket.SCM_RIGHTS,
            cast(p_char, address(liveness.own_descriptor))[:4],
        )
        try:  # noqa: SIM105
            end.socket.sendmsg([b"\0"], [rights], socket.MSG_NOSIGNAL)
        except ConnectionError:
            pass  # the peer has gone already, but what it sent is still to be received

        self.descriptor = fork.close_on_fork(end.socket.fileno())
        self.event_fd = fork.close_on_fork(end.event_fd)
        self.peer_event_fd = fork.close_on_fork(end.peer_event_fd)
        self.generation = fork.generation
        self.sides = end.take_mapping()
        self.own, self.theirs = self.sides + end.side, self.sides + (1 - end.side)
        lay_rings(self.outgoing, self.own)
        self.outgoing[BULK].short_laps = ring.SHORT_LAPS
        lay_rings(self.incoming, self.theirs)
        self.cma = ShmCma(self)
        end.socket.detach()
        end.event_fd = end.peer_event_fd = -1
        self.read_socket()

    def release(self) -> cython.void:
        if self.generation == fork.generation:  # a child inherits no mapping
            munmap(self.sides, 2 * sizeof(Side))
            liveness.unmap_page(self.peer.life)
        fork.close_tracked(self.descriptor)
        fork.close_tracked(self.event_fd)
        fork.close_tracked(self.peer_event_fd)
        for index in range(self.passed.size // sizeof(cython.int)):
            fork.close_tracked(cast(cython.p_int, self.passed.data)[index])
        free_buffer(address(self.passed))

    # Frames

    def reserve(self, lane: Lane, size: uint32_t) -> p_char:
        if fires(address(self.full_ring)):
            self.retry = True
            return NULL
        return ring.reserve_frame(self.outgoing + lane, size)

    def commit(self, lane: Lane, size: uint32_t) -> cython.void:
        ring.commit_frame(self.outgoing + lane, size)
        self.wrote = True

    def peek(self, lane: Lane, size: pointer[uint32_t]) -> p_char:
        source: pointer[Ring] = self.incoming + lane
        size[0] = ring.next_size(source)
        if size[0] == 0:
            return NULL
        if not ring.lies_within(source, size[0]):
            store(address(self.found_state), GARBLED)
            return NULL
        return source.data + source.offset + ring.PREFIX

    def consume(self, lane: Lane, size: uint32_t) -> cython.void:
        if ring.consume_frame(self.incoming + lane, size):
            self.made_room = True

    def flush(self, urgent: bint) -> bint:
        if not (self.wrote or self.made_room):
            return False
        urgent |= self.made_room
        self.wrote = self.made_room = False
        fence()  # pairs with the fence that follows a waiter's setting of its flag
        ring.prepare_next(self.outgoing + MESSAGES)
        woke = wake(self.theirs, self.peer_event_fd)
        if self.wrote_call:
            self.wrote_call = False
            woke |= wake_handlers(self.theirs, self.peer_event_fd)
        async_armed = address(self.theirs.async_armed)
        if urgent and load(async_armed) and swap(async_armed, 0):
            self.wake_peer_thread()
            return True
        return woke

    def call_for_room(self) -> cython.void:
        if self.outgoing[BULK].full:  # with a reader that is not running, a longer lap saves sleeps
            self.outgoing[BULK].short_laps = 0
        messages: pointer[Ring] = self.outgoing + MESSAGES
        if messages.full and self.called_at != messages.known_tail + 1:
            self.called_at = messages.known_tail + 1
            self.wake_peer_thread()

    def wake_peer_thread(self) -> cython.void:
        # A full socket has woken the thread already, and a broken one shows in `read_socket`.
        syscalls.send(self.descriptor, b"\0", 1, syscalls.MSG_DONTWAIT | syscalls.MSG_NOSIGNAL)

    # Descriptors

    def pass_descriptor(self, fd: cython.int) -> bint:
        if syscalls.send_descriptor(self.descriptor, PASSING, fd) > 0 or errno.errno == errno.EPIPE:
            return True
        self.retry = True
        return False

    def next_descriptor(self) -> cython.int:
        if not self.passed.size:
            self.read_socket()
        if not self.passed.size:
            return -(self.shortage or errno.EPROTO)
        return cast(cython.p_int, self.passed.data)[0]

    def take_descriptor(self) -> cython.void:
        self.passed.size -= sizeof(cython.int)
        memmove(self.passed.data, self.passed.data + sizeof(cython.int), self.passed.size)

    def keep(self, fd: cython.int) -> bint:
        added: cython.p_int = NULL
        if self.passed.size >= MAX_PASSED * sizeof(cython.int):
            store(address(self.found_state), GARBLED)
        elif fork.try_close_on_fork(fd):
            added = cast(cython.p_int, extend(address(self.passed), sizeof(cython.int)))
        if added == NULL:
            fork.close_tracked(fd)
            return False
        added[0] = fd
        return True

    # The peer

    def peer_state(self) -> PeerState:
        # Check for death first, so that a peer that closed and then exited counts as closed.
        found = load(address(self.found_state))
        if found == OPEN and self.peer.life != NULL and liveness.has_ended(self.peer.life):
            found = LOST
        said = load(address(self.theirs.peer_state))
        if found == GARBLED or said > LOST:
            return GARBLED
        return said if said >= CLOSED or found == OPEN else found

    def refresh(self) -> PeerState:
        self.retry = False
        for lane in range(cast(cython.int, LANES)):
            self.outgoing[lane].full = False
        self.noted_state = self.peer_state()
        return self.noted_state

    def poll(self) -> bint:
        for lane in range(cast(cython.int, LANES)):
            if ring.has_frame(self.incoming + lane) or ring.has_new_room(self.outgoing + lane):
                return True
        peer_state = self.peer_state()
        return self.retry or peer_state >= CLOSED or peer_state != self.noted_state

    def read_socket(self) -> cython.void:
        self.shortage = 0
        if not self.has_greeting and not self.read_greeting():
            return
        data = cython.declare(cython.char[256])
        extras = cython.declare(syscalls.Extras)
        for _ in range(1024):  # more than a socket holds
            # At the descriptor limit a plain read would drop a descriptor for good.
            size = syscalls.receive(self.descriptor, data, 256, syscalls.MSG_PEEK, address(extras))
            if size < 0 and errno.errno == errno.EAGAIN:
                return
            if size > 0 and data[size - 1] == PASSING:
                if extras.fd < 0 or not self.keep(extras.fd):
                    self.shortage = errno.EMFILE if extras.lost else errno.ENOMEM
                    return
            elif extras.fd >= 0:
                close(extras.fd)
            if size > 0:
                self.was_called |= size > 1 or extras.fd < 0
                syscalls.recv(self.descriptor, data, size, syscalls.MSG_DONTWAIT)
            else:
                unused: bint = not load(address(self.theirs.claimed))
                closed: bint = unused and load(address(self.theirs.copies)) == 0
                replace(address(self.found_state), OPEN, CLOSED if closed else LOST)
                return

    def read_greeting(self) -> bint:
        """Reads the peer's greeting. Returns False if the socket has nothing to read yet."""
        data: cython.char = 0
        extras = cython.declare(syscalls.Extras)
        size = syscalls.receive(
            self.descriptor, address(data), 1, syscalls.MSG_PEEK, address(extras)
        )
        if size <= 0:
            return size == 0 or errno.errno != errno.EAGAIN
        self.has_greeting, self.peer.pid, self.is_self = True, extras.pid, extras.pid == getpid()
        if extras.fd < 0:
            # The liveness page was lost at the descriptor limit, so CMA is off and only the socket
            # reveals a death.
            return True
        page = liveness.map_page(extras.fd)
        fence()  # `peer_state` reads the pointer without the lock
        self.peer.life = page
        close(extras.fd)
        return True

    def announce(self, peer_state: PeerState) -> cython.void:
        store(address(self.own.peer_state), peer_state)
        self.wrote = self.wrote_call = True
        self.flush(True)

    # Waiting

    def shares_core(self) -> bint:
        core: uint32_t = syscalls.sched_getcpu() + 1
        if load(address(self.own.core)) != core:
            store(address(self.own.core), core)
        return core != 0 and load(address(self.theirs.core)) == core

    def prepare_sleep(self) -> uint32_t:
        ticket = set_bits(address(self.own.alert), SLEEPING)
        fence()
        return ticket

    def sleep(self, ticket: uint32_t, ns: int64_t) -> bint:
        return syscalls.futex_wait(address(self.own.alert), ticket, ns)

    def watch(self) -> cython.void:
        if not load(address(self.own.alert)) & WATCHING:
            set_bits(address(self.own.alert), WATCHING)
            fence()

    def watch_calls(self) -> cython.void:
        if not load(address(self.own.awaits_call)):
            store(address(self.own.awaits_call), 1)
            fence()

    def wake_handlers(self) -> cython.void:
        fence()
        wake_handlers(self.own, self.event_fd)

    def arm_async(self, on: bint) -> bint:
        async_armed = address(self.own.async_armed)
        if not on:
            store(async_armed, 0)
        elif not load(async_armed):
            store(async_armed, 1)
            fence()
            return True
        return False

    def wake_waiters(self) -> cython.void:
        wake(self.own, self.event_fd)

    def set_busy(self, on: bint) -> cython.void:
        store(address(self.own.busy), on)

    def peer_pid(self, is_open: bint) -> cython.int:
        if is_open and not self.has_greeting:
            self.read_greeting()
        return self.peer.pid if self.has_greeting else self.expected_pid

    def peer_is_busy(self) -> bint:
        return load(address(self.theirs.busy))

    # Rendezvous outcomes. A slot holds the message's id above three bits for its outcome.

    def open_rndv(self, slot: uint32_t, id: uint32_t) -> cython.void:
        store(self.own.slots + slot, id << 3)

    def is_rndv_open(self, slot: uint32_t, id: uint32_t) -> bint:
        prefetch_for_write(self.theirs.slots + slot)  # for `resolve`, which is to follow
        return load(self.theirs.slots + slot) == id << 3

    def resolve(
        self, ours: bint, slot: uint32_t, id: uint32_t, outcome: RndvOutcome
    ) -> RndvOutcome:
        side = self.own if ours else self.theirs
        found = replace(side.slots + slot, id << 3, id << 3 | outcome)
        if found == id << 3:
            return outcome
        # A sender reuses a slot only after it has finished with the message.
        return found & 7 if found >> 3 == id else WITHDRAWN


@cython.final
@cython.cclass
class ShmCma(CmaOps):
    def __init__(self, link: ShmLink) -> None:
        self.link, self.peer = cast(p_void, link), address(link.peer)
        self.own, self.theirs = address(link.own.grant), address(link.theirs.grant)

    def read_greeting(self) -> cython.void:
        """The peer's pid comes with its greeting, which may not have been read yet."""
        if not cast(ShmLink, self.link).has_greeting:
            cast(ShmLink, self.link).read_socket()

    def pull(
        self,
        local: pointer[iovec],
        local_count: uint64_t,
        remote: pointer[iovec],
        remote_count: uint64_t,
    ) -> int64_t:
        self.read_greeting()
        return cma.pull(self.peer, local, local_count, remote, remote_count)

    def grant(self, attempt: uint32_t, runs: pointer[iovec], count: uint64_t) -> cython.int:
        self.read_greeting()
        return cma.grant(self.peer, self.own, attempt, runs, count)

    def recall(self) -> bint:
        return cma.recall(self.own)

    def revoke(self) -> cython.void:
        cma.revoke(self.peer, self.own)

    def push(self, attempt: uint32_t, local: pointer[iovec], count: uint64_t) -> int64_t:
        self.read_greeting()
        return cma.push(self.peer, self.theirs, attempt, local, count)


@cython.cfunc
@cython.exceptval(check=False)
def lay_rings(rings: pointer[Ring], writer: pointer[Side]) -> cython.void:
    rings[MESSAGES].data, rings[MESSAGES].capacity = writer.messages, sizeof(writer.messages)
    rings[CONTROL].data, rings[CONTROL].capacity = writer.control, sizeof(writer.control)
    rings[BULK].data, rings[BULK].capacity = writer.bulk, sizeof(writer.bulk)
    for lane in range(cast(cython.int, LANES)):
        rings[lane].tail = writer.tails + lane
        rings[lane].batch = rings[lane].capacity // 32


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def wake(side: pointer[Side], event_fd: cython.int) -> bint:
    alert = load(address(side.alert))
    for _ in range(4):  # well-behaved waiters change `alert` at most twice
        if not alert & WAITING:
            return False
        found = replace(address(side.alert), alert, (alert | WAITING) + 1)
        if found == alert:
            break
        alert = found
    if alert & SLEEPING:
        syscalls.futex_wake(address(side.alert))
    if alert & WATCHING:
        syscalls.eventfd_write(event_fd, 1)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def wake_handlers(side: pointer[Side], event_fd: cython.int) -> bint:
    if not (load(address(side.awaits_call)) and swap(address(side.awaits_call), 0)):
        return False
    syscalls.eventfd_write(event_fd, 1)
    return True
