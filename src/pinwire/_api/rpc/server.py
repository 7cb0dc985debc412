"""The serving side of active messages, and the one thread that runs handlers.

A call is a named message in the CALLS space, tagged with a number that its reply carries back in
the REPLIES space. A notification has the tag 0. A reply's name is empty, or else the name of
the error's type, a line end and the error's text.
"""

from __future__ import annotations

import inspect
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from pinwire._api.request import Request
from pinwire._api.rma.access import peer_is_halted
from pinwire._api.wait import Waitable, wait
from pinwire._linux import fork
from pinwire._linux.poller import EventFd
from pinwire._log import log
from pinwire._util.deadline import Deadline
from pinwire._util.unpatched import RLock, start_thread
from pinwire.errors import (
    ClosedError,
    LimitError,
    PeerClosedError,
    PeerLostError,
    PinwireError,
    ProtocolError,
)

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

    from pinwire._api.connection import Connection
    from pinwire._api.endpoint import Endpoint

CALLS, REPLIES = 1, 2  # as in _protocol/wire.pxd
SETTLING_TIME = 0.1  # seconds after an `on` in which an unknown name may still be registered
TIMEOUT = 1.0  # seconds that a close waits for a running handler
RETRY = 0.1  # seconds between tries when a call cannot arrive for lack of memory or descriptors
_STALLED = 0.05  # seconds that a caller has to start receiving its reply
_ENDED = (ClosedError, PeerClosedError, PeerLostError, ProtocolError)

_serving: ContextVar[tuple[Service, object] | None] = ContextVar("pinwire_serving", default=None)


def check_name(name: object) -> str:
    """Returns the name as a plain str, converting a subclass such as a StrEnum member."""
    if not isinstance(name, str):
        raise TypeError(f"a handler's name must be a str; got {type(name).__name__}")
    return str.__str__(name)


def split_name(value: Any) -> tuple[str, Any]:
    if type(value) is not tuple or len(value) != 2 or type(value[0]) is not str:
        raise PinwireError("the peer sent an active message without a name")
    return value


def _fail(connection: Connection, number: int, name: str, error: BaseException) -> None:
    summary = "".join(traceback.format_exception_only(error)).strip()
    text = f"{summary}\n\n{''.join(traceback.format_exception(error))}"
    if not number:
        log.warning("the notification %r failed: %s", name, text)
        return
    type_name = type(error).__name__.replace("\n", " ")
    with suppress(ClosedError):
        connection._isend_named(REPLIES, number, f"{type_name}\n{text}", None)


class Reply(NamedTuple):
    """A reply still being sent. It must finish before the next handler can change its result."""

    connection: Connection
    request: Request
    number: int
    name: str
    result: object

    def finish(self) -> None:
        """Waits while the caller receives the reply. If the caller stalls, sends a copy instead."""
        request, start, allowed = self.request, time.monotonic(), _STALLED
        while not request._finish_by(0.002) and not peer_is_halted(request._endpoint):
            allowed = max(allowed, request._grace())
            if time.monotonic() > start + allowed:
                break
        try:
            with suppress(*_ENDED):
                if request.cancel():
                    send = self.connection._isend_named
                    send(REPLIES, self.number, "", self.result, snapshot=True)
                else:
                    request.wait()
        except Exception as error:
            _fail(self.connection, self.number, self.name, error)


class Service:
    """The handlers of one connection. It takes the next call only when the last is answered."""

    def __init__(self, connection: Connection, runner: Runner) -> None:
        self.connection, self._runner = connection, runner
        self.handlers: dict[str, tuple[Callable[[Any], Any], asyncio.AbstractEventLoop | None]] = {}
        self.settled_at = 0.0
        self.turn: object = None  # a token for the call being served, or None
        self.request: Request | None = None
        self._is_held_up = False

    def is_serving_here(self) -> bool:
        return self.turn is not None and _serving.get() == (self, self.turn)

    def is_busy_elsewhere(self) -> bool:
        """Whether a call is running or has arrived, and can finish without this thread."""
        serving = _serving.get()
        if serving is not None and serving[0].is_serving_here():
            return self.turn is not None and serving[0] is not self
        request = self.request
        return self.connection is not None and (request is None or request._finished())

    def let_finish(self, deadline: Deadline) -> None:
        """Lets handlers finish before a close, which often closely follows the peer's last call."""
        patience = Deadline(deadline.at_most(TIMEOUT))
        while self.is_busy_elsewhere() and patience.left():
            time.sleep(0.0005)

    def listen(self) -> None:
        self.turn = None
        try:
            self.request = self.connection._irecv_named(CALLS, None)
        except ClosedError:
            self._runner.remove(self)

    def serve(self, request: Request) -> None:
        self.request, self.turn = None, object()
        name = "a message"
        token = _serving.set((self, self.turn))
        try:
            try:
                name, obj = split_name(request.wait())
            except Exception as error:
                if request._is_last or request._endpoint.closed:
                    self.turn = None
                    self._runner.remove(self)
                    return
                if request._has_no_message:
                    self._hold_up(error)
                    return
                if isinstance(error, LimitError | MemoryError):
                    request._endpoint.discard(CALLS, request._tag)
                raise
            self._is_held_up = False
            handler, loop = self._find(name)
            result = handler(obj)
            if inspect.isawaitable(result):
                self._continue_on(loop, result, request._tag, name)
                return
            if request._tag:
                self._reply(request._tag, name, result)
        except BaseException as error:  # even SystemExit harms only its own call
            _fail(self.connection, request._tag, name, error)
        finally:
            _serving.reset(token)
        self.listen()

    def _hold_up(self, error: Exception) -> None:
        if not self._is_held_up:
            log.warning("handlers are held up: %s", error)
        self._is_held_up, self.turn = True, None
        self._runner.retry(self)

    def _find(self, name: str) -> tuple[Callable[[Any], Any], asyncio.AbstractEventLoop | None]:
        while name not in self.handlers:
            if time.monotonic() > self.settled_at:
                raise LookupError(
                    f"no handler is named {name!r}; there are {sorted(self.handlers)}"
                )
            time.sleep(0.001)
        return self.handlers[name]

    def _reply(self, number: int, name: str, result: object) -> None:
        with suppress(*_ENDED):
            sent = self.connection._isend_named(REPLIES, number, "", result, defer=False)
            if sent.done():
                sent.wait()
            else:
                self._runner.reply = Reply(self.connection, sent, number, name, result)

    def _continue_on(
        self, loop: asyncio.AbstractEventLoop | None, result: Awaitable[Any], number: int, name: str
    ) -> None:
        import asyncio  # imported late because it is slow; any loop has loaded it already

        async def finish() -> None:
            try:
                value = await result
                if number:
                    with suppress(*_ENDED):
                        await self.connection._isend_named(REPLIES, number, "", value)
            except BaseException as error:
                _fail(self.connection, number, name, error)

        def resume(future: Future[None]) -> None:
            if future.cancelled():
                _fail(self.connection, number, name, asyncio.CancelledError())
            self.listen()
            self._runner.changed()

        if loop is None or loop.is_closed():
            if inspect.iscoroutine(result):
                result.close()
            raise TypeError("a coroutine handler needs a pinwire.aio connection and a running loop")
        asyncio.run_coroutine_threadsafe(finish(), loop).add_done_callback(resume)


class Runner(Waitable):
    """The handler thread. As a Waitable, it is ready when its set of requests has changed."""

    def __init__(self) -> None:
        self._event_fd, self._changed = EventFd(), False
        self._services: dict[Service, None] = {}
        self.reply: Reply | None = None
        self._held_up: list[Service] = []
        self._retry_at = Deadline(0)
        self.thread_id = 0
        start_thread(self._run, "pinwire-handlers")

    def add(self, service: Service) -> None:
        self._services[service] = None
        service.listen()
        self.changed()

    def remove(self, service: Service) -> None:
        self._services.pop(service, None)
        service.connection = None  # type: ignore[assignment]  # its user may have dropped it

    def retry(self, service: Service) -> None:
        if not self._held_up:
            self._retry_at = Deadline(RETRY)
        self._held_up.append(service)

    def changed(self) -> None:
        self._changed = True
        self._event_fd.ring()

    def _ready(self) -> bool:
        return self._changed

    def _source(self) -> EventFd:
        return self._event_fd

    def _run(self) -> None:
        self.thread_id = threading.get_native_id()
        while True:
            self._serve_ready()

    def _serve_ready(self) -> None:
        self._changed = False
        while self._held_up and not self._retry_at.left():
            self._held_up.pop().listen()
        waiting = {request: each for each in list(self._services) if (request := each.request)}
        replies = [self.reply.request] if self.reply else []
        try:
            ready = wait(
                [*replies, *waiting, self], self._retry_at.left() if self._held_up else None
            )
        except OSError as error:
            log.warning("handlers are held up: %s", error)
            time.sleep(TIMEOUT)
            return
        for item in ready:
            if item is not self and self.reply is not None:
                reply, self.reply = self.reply, None
                reply.finish()
                del reply
            if isinstance(item, Request) and item in waiting:
                waiting[item].serve(item)


_runners: dict[int, Runner] = {}  # by fork generation
_guards: dict[int, RLock] = {}


def check_may_call(endpoint: Endpoint) -> None:
    """Refuses a call that could not be answered until the handler that makes it has returned."""
    if endpoint.service is not None and endpoint.service.is_serving_here():
        raise PinwireError("a handler cannot call on its own connection; use notify or send")
    if _serving.get() is not None and _is_runner() and endpoint.peer_is_here:
        raise PinwireError(
            "a handler cannot call a peer in its own process: the same thread would have to answer"
        )


def _is_runner() -> bool:
    runner = _runners.get(fork.current_generation())
    return runner is not None and runner.thread_id == threading.get_native_id()


def register(
    connection: Connection,
    name: str,
    handler: Callable[[Any], Any],
    loop: asyncio.AbstractEventLoop | None,
) -> None:
    name = check_name(name)
    if not callable(handler):
        raise TypeError(f"a handler must be callable; got {type(handler).__name__}")
    if loop is None and inspect.iscoroutinefunction(handler):
        raise TypeError("a coroutine handler needs a pinwire.aio connection and a running loop")
    endpoint, generation = connection._source(), fork.current_generation()
    if endpoint.closed:
        raise ClosedError(f"{endpoint.name} is closed")
    with _guards.setdefault(generation, RLock()):
        if generation not in _runners:
            _runners[generation] = Runner()
        first = endpoint.service is None
        service = endpoint.service = endpoint.service or Service(connection, _runners[generation])
        service.handlers[name] = handler, loop
        service.settled_at = time.monotonic() + SETTLING_TIME
        if first:
            _runners[generation].add(service)
