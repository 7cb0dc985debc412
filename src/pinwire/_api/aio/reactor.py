"""Wakes coroutines through a descriptor that their event loop reads."""

from __future__ import annotations

import asyncio
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from pinwire._api.ops import describe
from pinwire._linux import poller
from pinwire._util.deadline import Deadline
from pinwire._util.interrupts import suppress

if TYPE_CHECKING:
    from pinwire._api.request import Request

Test = Callable[[], object]
_FEW_TAGS = 8  # up to this many tags, probing each costs less than listing the new messages


class AwaitedSource(poller.Pollable, Protocol):
    @property
    def hooks(self) -> list[Callable[[], object]]:
        """Callbacks that run when the source closes, since its descriptor then stops signalling."""

    def advance(self) -> None: ...


class _PlainSource:
    """The source of a request that has no endpoint, and so nothing to advance or to close."""

    def __init__(self, source: poller.Pollable | poller.HasFileno) -> None:
        self._pollable = poller.as_pollable(source)
        self.hooks: list[Callable[[], object]] = []

    def watch(self) -> int:
        return self._pollable.watch()

    def advance(self) -> None:
        pass


class _Waiters:
    """The coroutines of one loop that wait on one source."""

    def __init__(self, driver: _Driver, source: AwaitedSource) -> None:
        self.driver, self.source, self.fd = driver, source, -1
        self.sleepers: set[asyncio.Future[None]] = set()  # those that wait for a request
        # Coroutines that wait for the same condition share one test, as do those that probe for the
        # same exact tag.
        self.tests: dict[Hashable, tuple[Test, set[asyncio.Future[None]]]] = {}
        self.probes: dict[Hashable, tuple[Test, set[asyncio.Future[None]]]] = {}
        self._mark: object = None

    def is_empty(self) -> bool:
        return not (self.sleepers or self.tests or self.probes)

    def look(self) -> None:
        """Wakes the coroutines that are ready, and watches the source again if any are left."""
        self._wake_ready()
        if not self.is_empty():
            self.listen()

    def listen(self) -> None:
        self.fd = self.driver.watcher.watch(self.source)
        self.driver.by_descriptor[self.fd] = self
        self._wake_ready()

    def _wake_ready(self) -> None:
        self.source.advance()
        if self.tests or self.probes:
            self._run_tests()

    def _run_tests(self) -> None:
        tags = None
        if len(self.probes) > _FEW_TAGS:
            self._mark, tags = describe.arrivals(self.source, self._mark)
        for waiting, keys in (self.tests, None), (self.probes, tags):
            for key in list(waiting) if keys is None else waiting.keys() & set(keys):
                test, futures = waiting[key]
                with suppress(Exception):  # the woken coroutine raises the error itself
                    if not test():
                        continue
                for future in futures:
                    _wake(future)
                del waiting[key]

    def on_finished(self, future: asyncio.Future[None]) -> None:
        if threading.get_ident() != self.driver.thread:
            self.driver.soon(self.on_finished, future)
            return
        self.sleepers.discard(future)
        _wake(future)

    def on_closed(self) -> None:
        self.driver.soon(self.look)

    def tidy(self) -> None:
        if self.is_empty() and self.driver.by_source.get(self.source) is self:
            del self.driver.by_source[self.source]
            self.source.hooks.remove(self.on_closed)
            if self.driver.by_descriptor.get(self.fd) is self:
                del self.driver.by_descriptor[self.fd]


class _Driver:
    """Watches the sources of one event loop, which keeps it alive through its reader callback."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.thread, self.watcher = loop, 0, poller.Poller()
        self.by_source: dict[AwaitedSource, _Waiters] = {}
        self.by_descriptor: dict[int, _Waiters] = {}
        loop.add_reader(self.watcher.epoll.fileno(), self._on_readable)

    def waiters(self, source: AwaitedSource) -> _Waiters:
        self.thread = threading.get_ident()
        waiters = self.by_source.get(source)
        if waiters is None:
            waiters = self.by_source[source] = _Waiters(self, source)
            source.hooks.append(waiters.on_closed)
        return waiters

    def soon(self, callback: Callable[..., object], *args: object) -> None:
        call_soon(self.loop, callback, *args)

    def _on_readable(self) -> None:
        for fd, _ in self.watcher.epoll.poll(0, 256):
            if waiters := self.by_descriptor.get(fd):
                waiters.look()


_drivers: weakref.WeakValueDictionary[int, _Driver] = weakref.WeakValueDictionary()
# By the id of what each wraps, since a driver has one set of waiters for each descriptor.
_plain_sources: weakref.WeakValueDictionary[int, _PlainSource] = weakref.WeakValueDictionary()


def call_soon(
    loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object
) -> None:
    with suppress(RuntimeError):  # the loop is closed
        loop.call_soon_threadsafe(callback, *args)


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _waiters(source: AwaitedSource) -> _Waiters:
    loop = asyncio.get_running_loop()
    driver = _drivers.get(id(loop))
    if driver is None:
        driver = _drivers[id(loop)] = _Driver(loop)
    return driver.waiters(source)


async def sleep(request: Request, timeout: float | None) -> None:
    """Waits for the request but takes no result, which a cancelled task would lose."""
    waiters = _waiters(request._endpoint)
    loop = waiters.driver.loop
    future = loop.create_future()
    callback = partial(waiters.on_finished, future)
    timer = None if timeout is None else loop.call_later(timeout, _wake, future)
    try:
        waiters.sleepers.add(future)
        request._when_finished(callback)
        waiters.listen()
        if not request._finished():
            await future
    finally:
        if timer is not None:
            timer.cancel()
        request._forget(callback)
        waiters.sleepers.discard(future)
        waiters.tidy()


async def until(source: AwaitedSource, key: Hashable, test: Test, timeout: float | None) -> None:
    """Returns when `test` is true or raises, or at the timeout.

    Tests with equal keys must be equivalent. An int key means that only a message with that tag can
    make the test true.
    """
    if timeout == 0:
        return
    waiters = _waiters(source)
    waiting = waiters.probes if type(key) is int else waiters.tests
    loop = waiters.driver.loop
    future = loop.create_future()
    timer = None if timeout is None else loop.call_later(timeout, _wake, future)
    entry = waiting.setdefault(key, (test, set()))
    try:
        entry[1].add(future)
        waiters.listen()
        await future
    finally:
        if timer is not None:
            timer.cancel()
        entry[1].discard(future)
        if not entry[1] and waiting.get(key) is entry:
            del waiting[key]
        waiters.tidy()


async def _finishes_now(request: Request) -> bool:
    """Implements a timeout of 0, which lets a transfer finish if the peer is ready for it now."""
    start, allowed = time.monotonic(), 0.0
    while not request._finished():
        allowed = max(allowed, request._grace())
        left = start + allowed - time.monotonic()
        if left <= 0:
            return False
        await sleep(request, left)
    return True


async def finished(request: Request, timeout: float | None = None) -> bool:
    """Waits for the request to finish. Returns False at the timeout."""
    if timeout == 0:
        return await _finishes_now(request)
    if request._finished():
        return True
    deadline = None if timeout is None else Deadline(timeout)
    while True:  # uvloop's timers round to a millisecond, and so may fire early
        await sleep(request, None if deadline is None else deadline.left())
        if request._finished():
            return True
        if deadline is not None and deadline.left() == 0:
            return False


async def result_of(request: Request) -> Any:
    if request._endpoint is not None:
        await finished(request)
        return request.wait()
    while not request._ready():
        inner = request._source()
        source = _plain_sources.setdefault(id(inner), _PlainSource(inner))
        await until(source, request, request._ready, None)
    return request.wait()
