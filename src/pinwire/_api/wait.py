"""Waits for any of several connections, listeners, requests and descriptors."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import cython
from cython import NULL, address, bint, cast, pointer
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.pinwire._api.arguments import read_poll_deadline, read_selector
from cython.cimports.pinwire._api.wait import LONG_LIST, MISSES_TO_PARK
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import pause
from cython.cimports.pinwire._linux.syscalls import EPOLL_BATCH, epoll_wait, now
from cython.cimports.pinwire._protocol.channel import Spin
from cython.cimports.pinwire._protocol.match_queue import Selector
from cython.cimports.pinwire._protocol.progress import spin
from cython.cimports.pinwire._protocol.progress.wait import MAX_SLEEP

from pinwire._linux.poller import DescriptorSet, Poller, as_pollable

idle = []
last_token = cython.declare(uint64_t, 0)


@cython.cclass
class Waitable:
    """What `wait` takes. A subclass in plain Python overrides `_ready` and `_source`.

    The source is a `Pollable`, or an object whose `fileno()` gets an edge whenever `_ready` may
    have become true. The descriptor is never read.
    """

    def is_ready(self, selector: pointer[Selector], certain: bint) -> bint:
        """Only the last check before a sleep must be `certain`; the others may skip the lock."""
        return self._ready()

    def watch_with(self, poller: object) -> cython.int:
        """Makes the poller wake when this item may be ready. Returns the descriptor, or -1."""
        return poller.watch(as_pollable(self._source()))

    def may_park(self) -> bint:
        """Whether only a new event can make it ready, whatever the selector."""
        return self.endpoint is not None and not self.endpoint.receiving.queued

    def _ready(self) -> bool:
        raise NotImplementedError

    def _source(self) -> object:
        return self.endpoint


@cython.final
@cython.cclass
class Descriptors(Waitable):
    """Stands last in a list of items, for all those that are not pinwire's own.

    They stay out of the wait set. It outlives the call, and epoll refuses regular files.
    """

    def is_ready(self, selector: pointer[Selector], certain: bint) -> bint:
        self.readable = self.descriptor_set.readable()
        return len(self.readable) != 0

    def watch_with(self, poller: object) -> cython.int:
        return -1


def wait(
    items: Iterable,
    timeout: object = None,
    *,
    tag: object = None,
    mask: object = None,
) -> list:
    """Returns the items that are ready, as soon as any is, or [] at the timeout.

    A connection is ready if it has a message that matches `tag` and `mask`, or its peer is gone.
    A listener is ready if it has a connection to accept, and a request if it has finished. A
    descriptor, or any other object with `fileno()`, is ready if reading it would not block.
    """
    selector = cython.declare(Selector)
    read_selector(address(selector), tag, mask)
    deadline = read_poll_deadline(timeout)
    if isinstance(items, Waitable):
        raise TypeError("wait takes a list of items, and not a single one")
    waited = list(items)
    if not waited and timeout is None:
        raise ValueError("wait with no items and no timeout would never return")
    for item in waited:
        if not isinstance(item, Waitable):
            return wait_with_descriptors(waited, address(selector), deadline)
    return wait_for(waited, address(selector), deadline)


@cython.cfunc
def wait_with_descriptors(items: list, selector: pointer[Selector], deadline: int64_t) -> list:
    own = [item for item in items if isinstance(item, Waitable)]
    descriptors: Descriptors = Descriptors()
    others = [item for item in items if not isinstance(item, Waitable)]
    descriptors.descriptor_set = DescriptorSet(others)
    ready = wait_for([*own, descriptors], selector, deadline)
    found = {id(item) for item in ready + descriptors.readable}
    return [item for item in items if id(item) in found]


@cython.cfunc
@cython.exceptval(-1, check=False)
def sleep(wait_set: WaitSet, items: list, ms: cython.int) -> cython.int:
    last = items[len(items) - 1] if items else None
    if type(last) is not Descriptors:
        return wait_set.poll(ms)
    cast(Descriptors, last).descriptor_set.sleep(wait_set.epoll, ms)
    return wait_set.poll(0)


def wait_for(items: list, selector: pointer[Selector], deadline: int64_t) -> list:
    wait_set: WaitSet = borrow() if len(items) >= LONG_LIST else None
    try:
        ready = scan(items, selector, wait_set)
        if ready is None and deadline:
            ready = spin_for(items, selector, deadline, wait_set)
        while ready is None and deadline and now() < deadline:
            wait_set = borrow() if wait_set is None else wait_set
            ready = wait_set.scan(items, selector, True)
            if ready is None:
                left: int64_t = min(deadline - now(), cast(int64_t, MAX_SLEEP))
                sleep(wait_set, items, (max(left, 0) + 999_999) // 1_000_000)
                PyErr_CheckSignals()
                ready = wait_set.scan(items, selector, False)
        return ready or []
    finally:
        if wait_set is not None and len(idle) < 8:
            idle.append(wait_set)


@cython.cfunc
def scan(items: list, selector: pointer[Selector], wait_set: WaitSet | None) -> list:
    """Returns the ready items, or None if there are none."""
    if wait_set is not None:
        wait_set.poll(0)
        return wait_set.scan(items, selector, False)
    ready: list = None
    for item in items:
        if cast(Waitable, item).is_ready(selector, False):
            if ready is None:
                ready = []
            ready.append(item)
    return ready


@cython.final
@cython.cclass
class WaitSet:
    """Blocks one waiter at a time, and lets it skip the connections that have been quiet.

    Checking a ring costs several cache misses. So a quiet connection is parked: it is asked to
    signal its eventfd at the next event, and is not checked until then.
    """

    def __init__(self) -> None:
        global last_token
        last_token += 1
        self.token = last_token
        self.watcher, self.parked, self.generation = Poller(), {}, fork.generation
        self.epoll = self.watcher.epoll.fileno()

    def scan(self, items: list, selector: pointer[Selector], to_sleep: bint) -> list:
        ready: list = None
        for value in items:
            item = cast(Waitable, value)
            if item.parked_by == self.token and not item.endpoint.closing:
                continue
            item.misses += 1
            watched: bint = to_sleep or (item.misses > MISSES_TO_PARK and item.may_park())
            fd = item.watch_with(self.watcher) if watched else -1
            if item.is_ready(selector, watched):
                item.misses = 0
                ready = [] if ready is None else ready
                ready.append(item)
            elif watched and fd >= 0 and item.may_park():
                item.parked_by, item.misses = self.token, 0
                self.parked.setdefault(fd, set()).add(weakref.ref(item))
        return ready

    def poll(self, ms: cython.int) -> cython.int:
        fds = cython.declare(cython.int[EPOLL_BATCH])
        count: cython.int = EPOLL_BATCH
        while count == EPOLL_BATCH:
            if ms:
                with cython.nogil:
                    count = epoll_wait(self.epoll, fds, ms)
            else:
                count = epoll_wait(self.epoll, fds, 0)
            ms = 0
            for index in range(count):
                for reference in self.parked.pop(fds[index], ()):
                    item: Waitable = reference()
                    if item is not None:
                        item.parked_by = 0
        return 0


@cython.cfunc
def borrow() -> WaitSet:
    while idle:
        wait_set: WaitSet = idle.pop()
        if wait_set.generation == fork.generation:
            return wait_set
    return WaitSet()


@cython.cfunc
def spin_for(
    items: list, selector: pointer[Selector], deadline: int64_t, wait_set: WaitSet | None
) -> list:
    """Spins on the items, holding the GIL to keep them open and releasing it between checks."""
    record: pointer[Spin] = NULL
    for item in items:
        endpoint = cast(Waitable, item).endpoint
        if endpoint is None or endpoint.shut or not endpoint.spin.limit:
            continue
        if not endpoint.link.shares_core():
            record = address(endpoint.spin)
            break
    if record == NULL:
        return None
    time = now()
    end: int64_t = min(time + spin.budget(record), deadline)
    polite_from: int64_t = time + spin.MIN_SPIN
    displaced: bint = False
    while time < end and not displaced:
        pause()
        ready = scan(items, selector, wait_set)
        if ready is not None:
            spin.paid(record)
            return ready
        time = now()
        if polite_from <= time < end:
            with cython.nogil:
                spin.give_way()
            displaced = now() - time > 2 * spin.MIN_SPIN
            polite_from = time + spin.MIN_SPIN
    spin.wasted(record)
    return None
