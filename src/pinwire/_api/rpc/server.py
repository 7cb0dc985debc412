"""The serving side of active messages, and the one thread that takes all calls.

A call is a named message in the CALLS space, tagged with a number that its reply carries back in
the REPLIES space. A notification has the tag 0. A reply's name is empty, or else the name of
the error's type, a line end and the error's text.
"""

from __future__ import annotations

import inspect
import operator
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from pinwire._api.endpoint import CALLS, REPLIES
from pinwire._api.request import Request
from pinwire._api.rma.access import peer_is_halted
from pinwire._api.rpc.threads import ThreadPool
from pinwire._api.wait import Waitable, wait
from pinwire._codec.values.attachments import DescriptorLimitError
from pinwire._linux import fork
from pinwire._linux.poller import EventFd
from pinwire._log import log
from pinwire._util.deadline import Deadline
from pinwire._util.unpatched import RLock, Wakeup, start_thread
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

SETTLING_TIME = 0.1  # seconds after an `on` in which an unknown name may still be registered
TIMEOUT = 1.0  # seconds that a close waits for a running handler
RETRY = 0.1  # seconds between tries when a call cannot arrive for lack of memory or descriptors
_STALLED = 0.05  # seconds that a caller has to start receiving its reply
_ENDED = (ClosedError, PeerClosedError, PeerLostError, ProtocolError)
# The usual results, for which this spares each call the slow test of an abstract class.
_NEVER_AWAITABLE = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict})

_serving: ContextVar[tuple[Service, object] | None] = ContextVar("pinwire_serving", default=None)


def check_name(name: object) -> str:
    """Returns the name as a plain str, converting a subclass such as a StrEnum member."""
    if type(name) is str:
        return name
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


class Handler(NamedTuple):
    function: Callable[[Any], Any]
    loop: asyncio.AbstractEventLoop | None
    concurrency: int


@dataclass(slots=True)
class Call:
    connection: Connection
    number: int  # 0 for a notification
    name: str
    obj: object

    def fail(self, error: BaseException) -> None:
        _fail(self.connection, self.number, self.name, error)

    def run(
        self, handler: Handler, on_reply: Callable[[Reply], None], on_end: Callable[[], None]
    ) -> bool:
        """Runs the handler and answers. `on_reply` gets a reply that is still being sent.

        Returns False if the call goes on in the handler's loop, which will then call `on_end`.
        """
        try:
            result = handler.function(self.obj)
            if type(result) not in _NEVER_AWAITABLE and inspect.isawaitable(result):
                self._continue_on(handler.loop, result, on_end)
                return False
            if self.number:
                self._reply(result, on_reply)
        except BaseException as error:  # even SystemExit harms only its own call
            self.fail(error)
        return True

    def _reply(self, result: object, on_reply: Callable[[Reply], None]) -> None:
        try:
            sent = self.connection._isend_named(REPLIES, self.number, "", result, defer=False)
            if sent.done():
                sent.wait()
            else:
                on_reply(Reply(self.connection, sent, self.number, self.name, result))
        except _ENDED:
            pass  # the caller is gone

    def _continue_on(
        self,
        loop: asyncio.AbstractEventLoop | None,
        result: Awaitable[Any],
        on_end: Callable[[], None],
    ) -> None:
        import asyncio  # imported late because it is slow; any loop has loaded it already

        async def finish() -> None:
            try:
                value = await result
                if self.number:
                    with suppress(*_ENDED):
                        await self.connection._isend_named(REPLIES, self.number, "", value)
            except BaseException as error:
                self.fail(error)

        def resume(future: Future[None]) -> None:
            if future.cancelled():
                self.fail(asyncio.CancelledError())
            on_end()

        if loop is None or loop.is_closed():
            if inspect.iscoroutine(result):
                result.close()
            raise TypeError("a coroutine handler needs a pinwire.aio connection and a running loop")
        asyncio.run_coroutine_threadsafe(finish(), loop).add_done_callback(resume)


class Service:
    """The handlers of one connection.

    It takes the next call when the last has been answered or, if that may overlap, has started.
    """

    def __init__(self, connection: Connection, runner: Runner) -> None:
        self.connection, self._runner = connection, runner
        self.handlers: dict[str, Handler] = {}
        self.settled_at = 0.0
        self.turn: object = None  # a token for the call that is being served in order, or None
        self.request: Request | None = None
        self.on_change: list[Callable[[], object]] = []  # called when it may have become idle
        self._overlapping: dict[str, set[object]] = {}  # a token for each such call, by name
        self._is_held_up = False

    def is_serving_here(self) -> bool:
        return self.turn is not None and _serving.get() == (self, self.turn)

    def is_busy_elsewhere(self) -> bool:
        """Whether a call is running or has arrived, and can finish without this thread."""
        serving = _serving.get()
        own = {serving and serving[1]}
        if any(tokens - own for tokens in list(self._overlapping.values())):
            return True
        if serving is not None and serving[0].is_serving_here():
            return self.turn is not None and serving[0] is not self
        request = self.request
        return self.connection is not None and (request is None or request._finished())

    def let_finish(self, deadline: Deadline) -> None:
        """Lets handlers finish before a close, which often closely follows the peer's last call."""
        deadline = Deadline(deadline.at_most(TIMEOUT))
        changed = Wakeup()
        self.on_change.append(changed.set)
        try:
            while self.is_busy_elsewhere() and (left := deadline.left()):
                changed.wait(left)
        finally:
            self.on_change.remove(changed.set)

    def listen(self) -> None:
        self.turn = None
        try:
            self.request = self.connection._irecv_named(CALLS, None)
        except ClosedError:
            self._runner.remove(self)
        if self.on_change:
            self._announce_change()

    def serve(self, request: Request) -> None:
        self.request = None
        try:
            name, obj = split_name(request.wait())
        except BaseException as error:  # unpickling can raise anything
            self._handle_error(request, error)
        else:
            self._is_held_up = False
            self.start(Call(self.connection, request._tag, name, obj))

    def start(self, call: Call) -> None:
        """Starts the call, or leaves it with the runner until its handler can take it."""
        handler = self.handlers.get(call.name)
        if handler is None and time.monotonic() < self.settled_at:
            self._runner.waiting[self] = call
        elif handler is None:
            names = sorted(self.handlers)
            call.fail(LookupError(f"no handler is named {call.name!r}; there are {names}"))
            self.listen()
        elif handler.concurrency == 1:
            self.turn = object()
            if self._run(call, handler, self.turn, self._runner.keep_reply, self._end_turn):
                self.listen()
        elif len(self._overlapping.get(call.name, ())) >= handler.concurrency:
            self._runner.waiting[self] = call
        else:
            self._start_overlapping(call, handler)
            self.listen()

    def _start_overlapping(self, call: Call, handler: Handler) -> None:
        tokens, token = self._overlapping.setdefault(call.name, set()), object()

        def end() -> None:
            tokens.remove(token)
            self._runner.changed()
            self._announce_change()

        def run() -> None:
            if self._run(call, handler, token, Reply.finish, end):
                end()

        tokens.add(token)
        if inspect.iscoroutinefunction(handler.function):
            run()
            return
        try:
            self._runner.threads.submit(run)
        except RuntimeError as error:  # no thread could be started
            call.fail(error)
            end()

    def _run(
        self,
        call: Call,
        handler: Handler,
        token: object,
        on_reply: Callable[[Reply], None],
        on_end: Callable[[], None],
    ) -> bool:
        before = _serving.set((self, token))
        try:
            return call.run(handler, on_reply, on_end)
        finally:
            _serving.reset(before)

    def _end_turn(self) -> None:
        self.listen()
        self._runner.changed()

    def _handle_error(self, request: Request, error: BaseException) -> None:
        if request._is_last or request._endpoint.closed:
            self._runner.remove(self)
            self._announce_change()
        elif request._has_no_message or isinstance(error, DescriptorLimitError):
            if not self._is_held_up:
                log.warning("handlers are held up: %s", error)
            self._is_held_up = True
            self._runner.retry(self)
        else:
            if isinstance(error, LimitError | MemoryError):
                request._endpoint.discard(CALLS, request._tag)
            _fail(self.connection, request._tag, "a message", error)
            self.listen()

    def _announce_change(self) -> None:
        for callback in self.on_change[:]:
            callback()


class Runner(Waitable):
    """The handler thread. As a Waitable, it is ready when its set of requests has changed."""

    def __init__(self) -> None:
        self._event_fd, self._changed = EventFd(), False
        self._services: dict[Service, None] = {}
        self._reply: Reply | None = None
        self.waiting: dict[Service, Call] = {}  # calls whose handler is missing, or has no room
        self.threads = ThreadPool()
        self._held_up: list[Service] = []
        self._retry_at = Deadline(0)
        self.thread_id = 0
        start_thread(self._run, "pinwire-handlers")

    def add(self, service: Service) -> None:
        self._services[service] = None
        service.listen()

    def remove(self, service: Service) -> None:
        self._services.pop(service, None)
        service.connection = None  # type: ignore[assignment]  # its user may have dropped it

    def retry(self, service: Service) -> None:
        if not self._held_up:
            self._retry_at = Deadline(RETRY)
        self._held_up.append(service)

    def keep_reply(self, reply: Reply) -> None:
        self._reply = reply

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
        timeout = self._resume() if self._held_up or self.waiting else None
        services = {request: each for each in list(self._services) if (request := each.request)}
        replies = [self._reply.request] if self._reply else []
        try:
            ready = wait([*replies, *services, self], timeout)
        except OSError as error:
            log.warning("handlers are held up: %s", error)
            time.sleep(TIMEOUT)
            return
        for item in ready:
            if self._reply is not None and item is not self:
                self._finish_reply()
            if isinstance(item, Request) and item in services:
                services[item].serve(item)

    def _resume(self) -> float | None:
        """Retries what was put off, and returns the seconds until that is next due."""
        while self._held_up and not self._retry_at.left():
            self._held_up.pop().listen()
        for service in list(self.waiting):
            call = self.waiting.pop(service)
            self._finish_reply()
            if call.connection.closed:
                service.listen()
            else:
                service.start(call)
        return self._timeout()

    def _finish_reply(self) -> None:
        reply, self._reply = self._reply, None
        if reply is not None:
            reply.finish()

    def _timeout(self) -> float | None:
        """The seconds until a held-up service is to be retried, or a missing handler given up."""
        delays = [self._retry_at.at_most(RETRY)] if self._held_up else []
        for service, call in self.waiting.items():
            if call.name not in service.handlers:
                delays.append(service.settled_at - time.monotonic())
        return min(delays) if delays else None


_runner = fork.PerProcess(Runner)
_guard = fork.PerProcess(RLock)


def check_may_call(endpoint: Endpoint) -> None:
    """Refuses a call that could not be answered until the handler that makes it has returned."""
    if endpoint.service is not None and endpoint.service.is_serving_here():
        raise PinwireError("a handler cannot call on its own connection; use notify or send")
    if _serving.get() is not None and _is_runner() and endpoint.peer_is_here:
        raise PinwireError(
            "a handler cannot call a peer in its own process: the same thread would have to answer"
        )


def _is_runner() -> bool:
    runner = _runner.peek()
    return runner is not None and runner.thread_id == threading.get_native_id()


def register(
    connection: Connection,
    name: str,
    handler: Callable[[Any], Any],
    loop: asyncio.AbstractEventLoop | None,
    concurrency: int,
) -> None:
    name = check_name(name)
    if isinstance(concurrency, bool) or not hasattr(type(concurrency), "__index__"):
        raise TypeError(f"concurrency must be an integer; got {type(concurrency).__name__}")
    if concurrency < 1:
        raise ValueError(f"concurrency must be 1 or more; got {concurrency}")
    if not callable(handler):
        raise TypeError(f"a handler must be callable; got {type(handler).__name__}")
    if loop is None and inspect.iscoroutinefunction(handler):
        raise TypeError("a coroutine handler needs a pinwire.aio connection and a running loop")
    endpoint = connection._source()
    if endpoint.closed:
        raise ClosedError(f"{endpoint.name} is closed")
    runner = _runner.get()
    with _guard.get():
        first = endpoint.service is None
        service = endpoint.service = endpoint.service or Service(connection, runner)
        service.handlers[name] = Handler(handler, loop, operator.index(concurrency))
        service.settled_at = time.monotonic() + SETTLING_TIME
        if first:
            runner.add(service)
        runner.changed()  # a call may be waiting for this name
