"""Waits for any of several connections, listeners and requests."""

from collections.abc import Iterable

import cython
from cython import NULL, address, bint, cast, pointer
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import int64_t
from cython.cimports.pinwire._api.arguments import read_deadline, read_selector
from cython.cimports.pinwire._linux.atomics import pause
from cython.cimports.pinwire._linux.calls import now
from cython.cimports.pinwire._protocol import spin
from cython.cimports.pinwire._protocol.state import Spin
from cython.cimports.pinwire._protocol.tags import Selector
from cython.cimports.pinwire._protocol.waiting import LONGEST_SLEEP

from pinwire._api import watcher


@cython.cclass
class Waitable:
    """What `wait` takes. A subclass in plain Python overrides `_ready` and `_source`."""

    def is_ready(self, selector: pointer[Selector], certain: bint) -> bint:
        """Only the last look before a sleep has to be `certain`; the others may skip the lock."""
        return self._ready()

    def _ready(self) -> bool:
        raise NotImplementedError

    def _source(self) -> object:
        return self.endpoint


def wait(
    items: Iterable,
    timeout: object = None,
    *,
    tag: object = None,
    mask: object = None,
) -> list:
    """Returns the items that are ready, as soon as any is, or [] at the timeout.

    A connection is ready if it has a message that matches `tag` and `mask`, or its peer is gone.
    A listener is ready if it has a connection to accept, and a request if it has finished.
    """
    selector = cython.declare(Selector)
    read_selector(address(selector), tag, mask)
    deadline = read_deadline(timeout)
    if isinstance(items, Waitable):
        raise TypeError("wait takes a list of items, and not a single one")
    waited = list(items)
    for item in waited:
        if not isinstance(item, Waitable):
            kind = type(item).__name__
            raise TypeError(f"wait takes connections, listeners and requests; got {kind}")
    if not waited and timeout is None:
        raise ValueError("wait with no items and no timeout would never return")
    return wait_for(waited, address(selector), deadline)


def wait_for(items: list, selector: pointer[Selector], deadline: int64_t) -> list:
    ready = scan(items, selector, False)
    if ready is None and deadline:
        ready = spin_for(items, selector, deadline)
    if ready is not None or now() >= deadline:
        return ready or []
    sleeper = watcher.borrow()
    try:
        while True:
            sleeper.watch_all([item._source() for item in items])
            ready = scan(items, selector, True)
            left: int64_t = min(deadline - now(), cast(int64_t, LONGEST_SLEEP))
            if ready is not None or left <= 0:
                return ready or []
            sleeper.epoll.poll(left / 1e9, 64)
            PyErr_CheckSignals()
            ready = scan(items, selector, False)
            if ready is not None:
                return ready
    finally:
        watcher.give_back(sleeper)


def scan(items: list, selector: pointer[Selector], certain: bint) -> list:
    ready: list = None
    for item in items:
        if cast(Waitable, item).is_ready(selector, certain):
            if ready is None:
                ready = []
            ready.append(item)
    return ready


def spin_for(items: list, selector: pointer[Selector], deadline: int64_t) -> list:
    """Looks with the GIL held, since that keeps the items open, and lets it go in between."""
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
    polite_from: int64_t = time + spin.SHORTEST
    displaced: bint = False
    while time < end and not displaced:
        pause()
        ready = scan(items, selector, False)
        if ready is not None:
            spin.paid(record)
            return ready
        time = now()
        if polite_from <= time < end:
            with cython.nogil:
                spin.give_way()
            displaced = now() - time > 2 * spin.SHORTEST
            polite_from = time + spin.SHORTEST
    spin.wasted(record)
    return None
