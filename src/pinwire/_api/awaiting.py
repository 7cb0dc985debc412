"""Wakes coroutines through a descriptor that their event loop reads."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from pinwire._api import watcher
from pinwire._api.arguments import Deadline

if TYPE_CHECKING:
    from pinwire._api.request import Request

Test = Callable[[], object]


class Source(watcher.Source, Protocol):
    @property
    def hooks(self) -> list[Callable[[], object]]:
        """Called when it closes, since its descriptor then falls silent."""

    def advance(self) -> None: ...


class _Waiters:
    """The coroutines of one loop that wait on one source."""

    def __init__(self, driver: _Driver, source: Source) -> None:
        self.driver, self.source, self.fd = driver, source, -1
        self.requests: dict[Request, set[asyncio.Future[None]]] = {}
        self.tests: dict[asyncio.Future[None], Test] = {}

    def look(self) -> None:
        """Wakes those who are ready, and listens again if any are left."""
        self._wake_ready()
        if self.requests or self.tests:
            self.listen()

    def listen(self) -> None:
        self.fd = self.driver.watcher.watch(self.source)
        self.driver.by_descriptor[self.fd] = self
        self._wake_ready()

    def _wake_ready(self) -> None:
        self.source.advance()
        for future, test in list(self.tests.items()):
            if not future.done():
                with suppress(Exception):  # the coroutine meets the error itself
                    if not test():
                        continue
                future.set_result(None)
            del self.tests[future]

    def on_finished(self, request: Request) -> None:
        if threading.get_ident() != self.driver.thread:
            self.driver.soon(self.on_finished, request)
            return
        for future in self.requests.pop(request, ()):
            _wake(future)

    def on_closed(self) -> None:
        self.driver.soon(self.look)

    def tidy(self) -> None:
        if not self.requests and not self.tests and self.driver.by_source.get(self.source) is self:
            del self.driver.by_source[self.source]
            self.source.hooks.remove(self.on_closed)
            if self.driver.by_descriptor.get(self.fd) is self:
                del self.driver.by_descriptor[self.fd]


class _Driver:
    """One for each event loop, which keeps it alive as its reader."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.thread, self.watcher = loop, 0, watcher.Watcher()
        self.by_source: dict[Source, _Waiters] = {}
        self.by_descriptor: dict[int, _Waiters] = {}
        loop.add_reader(self.watcher.epoll.fileno(), self._on_readable)

    def waiters(self, source: Source) -> _Waiters:
        self.thread = threading.get_ident()
        waiters = self.by_source.get(source)
        if waiters is None:
            waiters = self.by_source[source] = _Waiters(self, source)
            source.hooks.append(waiters.on_closed)
        return waiters

    def soon(self, callback: Callable[..., object], *args: object) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self.loop.call_soon_threadsafe(callback, *args)

    def _on_readable(self) -> None:
        for fd, _ in self.watcher.epoll.poll(0, 256):
            if waiters := self.by_descriptor.get(fd):
                waiters.look()


_drivers: weakref.WeakValueDictionary[int, _Driver] = weakref.WeakValueDictionary()


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def _sleep(source: Source, wanted: Request | Test, timeout: float | None) -> None:
    """Signals readiness only: a task that is cancelled drops a future's result."""
    loop = asyncio.get_running_loop()
    driver = _drivers.get(id(loop))
    if driver is None:
        driver = _drivers[id(loop)] = _Driver(loop)
    waiters, future = driver.waiters(source), loop.create_future()
    timer = None if timeout is None else loop.call_later(timeout, _wake, future)
    try:
        if callable(wanted):
            waiters.tests[future] = wanted
        else:
            waiters.requests.setdefault(wanted, set()).add(future)
            wanted._when_finished(partial(waiters.on_finished, wanted))
        waiters.listen()
        if callable(wanted) or not wanted._finished():
            await future
    finally:
        if timer is not None:
            timer.cancel()
        if callable(wanted):
            waiters.tests.pop(future, None)
        else:
            waiters.requests.get(wanted, set()).discard(future)
            if not waiters.requests.get(wanted):
                waiters.requests.pop(wanted, None)
                wanted._when_finished(None)
        waiters.tidy()


async def until(source: Source, test: Test, timeout: float | None) -> None:
    """Returns when `test` is true or raises, or at the timeout."""
    if timeout != 0:
        await _sleep(source, test, timeout)


async def finished(request: Request, timeout: float | None = None) -> bool:
    """False at the timeout."""
    if timeout == 0:
        return request._finish_now()
    if request._finished():
        return True
    deadline = Deadline(timeout)
    while True:  # uvloop's timers round to a millisecond, and so may fire early
        await _sleep(request._source(), request, deadline.left())
        if request._finished():
            return True
        if deadline.left() == 0:
            return False


async def result_of(request: Request) -> Any:
    await finished(request)
    return request.wait()
