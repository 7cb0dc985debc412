"""The classes of `pinwire.aio`. Each wraps its blocking namesake, whose documentation applies."""

import asyncio
import functools
import operator
from collections.abc import Callable
from contextlib import closing
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack

import numpy as np

from pinwire._api import connection, listener, message, shutdown
from pinwire._api.aio import reactor
from pinwire._api.closing import Closer
from pinwire._api.connect import attempts
from pinwire._api.endpoint import CALLS
from pinwire._api.ops.status import Status
from pinwire._api.pair import pair as blocking_pair
from pinwire._api.reports import Peer, Pending
from pinwire._api.request import Request
from pinwire._api.rma import windows
from pinwire._api.rpc import client, server
from pinwire._api.transfer import Transfer
from pinwire._codec.values import standard
from pinwire._codec.values.classes import Registration
from pinwire._options import Keywords, resolve
from pinwire._util.deadline import Deadline, Timeout, seconds_in
from pinwire._util.interrupts import suppress
from pinwire._wireup.unix_address import Where
from pinwire.errors import PeerClosedError

_Class = TypeVar("_Class", bound=type)


def _checked(timeout: Timeout) -> float | None:
    """Validates a timeout before a request is posted, so that a bad one leaves nothing behind."""
    if timeout is None or Deadline(timeout).left() is None:
        return None
    return float(seconds_in(timeout) or 0)


async def _complete(start: Callable[[], Request], timeout: Timeout) -> Any:
    timeout = timeout if timeout is None else _checked(timeout)
    started: list[Request] = []
    try:
        # `map` stores the request from C code, because a signal handler could run between a Python
        # call and its assignment.
        started += map(operator.call, [start])
        request = started[0]
        if timeout is None:  # the usual case, which is spared a coroutine
            while not request._finished():
                await reactor.sleep(request, None)
        elif not await reactor.finished(request, timeout):
            request._time_out(timeout)
        return request.wait()  # the last step, after which nothing can cancel the task
    except BaseException:
        for request in started:
            request._abandon()
        raise


async def _let_finish(service: server.Service, timeout: float) -> None:
    """Like `Service.let_finish`, but leaves the loop free to run the handlers."""
    changed = asyncio.Event()
    wake = functools.partial(reactor.call_soon, asyncio.get_running_loop(), changed.set)
    service.on_change.append(wake)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while service.is_busy_elsewhere():
                    await changed.wait()
                    changed.clear()
    finally:
        service.on_change.remove(wake)


def _documented_as(original: type) -> Callable[[_Class], _Class]:
    """Copies docstrings from the blocking class to the members that have none, for `help`."""

    def document(cls: _Class) -> _Class:
        for name, member in vars(cls).items():
            if not name.startswith("_") and not member.__doc__:
                member.__doc__ = getattr(original, name).__doc__
        return cls

    return document


@_documented_as(message.Message)
class Message:
    """A `pinwire.Message` whose receives are awaited."""

    def __init__(self, inner: message.Message) -> None:
        self._inner = inner

    @property
    def tag(self) -> int:
        return self._inner.tag

    @property
    def nbytes(self) -> int:
        return self._inner.nbytes

    async def recv(self, *, device: object = None, timeout: Timeout = None) -> Any:
        return await _complete(functools.partial(self._inner._irecv, device), timeout)

    async def recv_into(
        self, target: object, *, partial: bool = False, timeout: Timeout = None
    ) -> Status:
        status: Status = await _complete(
            functools.partial(self._inner._irecv_into, target, partial), timeout
        )
        return status

    def discard(self) -> None:
        self._inner.discard()

    def __repr__(self) -> str:
        return repr(self._inner)


@_documented_as(windows.RemoteWindow)
class RemoteWindow:
    """The peer's end of a window, whose `read` and `write` are awaited."""

    def __init__(self, inner: windows.RemoteWindow) -> None:
        self._inner = inner
        self.iread, self.iwrite = inner.iread, inner.iwrite

    @property
    def shape(self) -> tuple[int, ...]:
        return self._inner.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._inner.dtype

    @property
    def writable(self) -> bool:
        return self._inner.writable

    async def read(
        self,
        local: object,
        rows: object = None,
        local_rows: object = None,
        *,
        timeout: Timeout = None,
    ) -> Status:
        status: Status = await _complete(
            functools.partial(self.iread, local, rows, local_rows), timeout
        )
        return status

    async def write(
        self,
        local: object,
        rows: object = None,
        local_rows: object = None,
        *,
        timeout: Timeout = None,
    ) -> Status:
        status: Status = await _complete(
            functools.partial(self.iwrite, local, rows, local_rows), timeout
        )
        return status

    def __repr__(self) -> str:
        return repr(self._inner)


@_documented_as(connection.Connection)
class Connection:
    """A `pinwire.Connection` whose waits are awaited. Cancelling a receive loses no message."""

    def __init__(self, inner: connection.Connection) -> None:
        self._inner = inner

    async def send(
        self,
        obj: object,
        tag: int = 0,
        *,
        copy: bool = True,
        sync: bool = False,
        replace: bool = False,
        writable: bool = False,
        timeout: Timeout = None,
    ) -> None:
        is_plain = copy and not (sync or replace or writable) and timeout is None
        if is_plain and self._inner._try_send(obj, tag):
            return
        await _complete(
            functools.partial(
                self._inner.isend,
                obj,
                tag,
                copy=copy,
                sync=sync,
                replace=replace,
                writable=writable,
            ),
            timeout,
        )

    async def recv(
        self,
        tag: int | None = None,
        *,
        mask: int | None = None,
        device: object = None,
        timeout: Timeout = None,
    ) -> Any:
        return await _complete(
            functools.partial(self._inner.irecv, tag, mask=mask, device=device), timeout
        )

    async def recv_into(
        self,
        target: object,
        tag: int | None = None,
        *,
        mask: int | None = None,
        partial: bool = False,
        timeout: Timeout = None,
    ) -> Status:
        status: Status = await _complete(
            functools.partial(self._inner._irecv_into, target, tag, mask, partial), timeout
        )
        return status

    def isend(
        self,
        obj: object,
        tag: int = 0,
        *,
        copy: bool = True,
        sync: bool = False,
        replace: bool = False,
        writable: bool = False,
    ) -> Request:
        return self._inner.isend(obj, tag, copy=copy, sync=sync, replace=replace, writable=writable)

    def irecv(
        self, tag: int | None = None, *, mask: int | None = None, device: object = None
    ) -> Request:
        return self._inner.irecv(tag, mask=mask, device=device)

    def irecv_into(
        self,
        target: object,
        tag: int | None = None,
        *,
        mask: int | None = None,
        partial: bool = False,
    ) -> Request:
        return self._inner.irecv_into(target, tag, mask=mask, partial=partial)

    def send_init(self, obj: object, tag: int = 0) -> Transfer:
        return self._inner.send_init(obj, tag)

    def recv_init(
        self, target: object, tag: int | None = None, *, mask: int | None = None
    ) -> Transfer:
        return self._inner.recv_init(target, tag, mask=mask)

    async def probe(
        self,
        tag: int | None = None,
        *,
        mask: int | None = None,
        claim: bool = False,
        timeout: Timeout = 0,
    ) -> Message | None:
        inner, deadline = self._inner, Deadline(timeout)
        while (found := inner.probe(tag, mask=mask, claim=claim)) is None:
            if deadline.left() == 0:
                return None
            key = None if tag is None else operator.index(tag)
            await reactor.until(
                inner._source(),
                key if mask is None else (key, operator.index(mask)),
                lambda: inner.probe(tag, mask=mask),
                deadline.left(),
            )
        return Message(found)

    def poll(self, timeout: Timeout = 0) -> bool:
        """This is not a coroutine, so a timeout blocks the loop. To wait, await `probe`."""
        return self._inner.poll(timeout)

    def fileno(self) -> int:
        return self._inner.fileno()

    def expose(self, arrays: object, *, axis: int = 0, writable: bool = False) -> windows.Window:
        return self._inner.expose(arrays, axis=axis, writable=writable)

    def open_window(self, key: bytes) -> RemoteWindow:
        """Opens a window.

        This blocks the loop for one round trip to the owner's progress thread.
        """
        return RemoteWindow(self._inner.open_window(key))

    def on(self, name: str, handler: Callable[[Any], object], *, concurrency: int = 1) -> None:
        """Registers a handler. A coroutine handler runs on the loop that is running now."""
        loop = None
        with suppress(RuntimeError):
            loop = asyncio.get_running_loop()
        server.register(self._inner, name, handler, loop, concurrency)

    async def call(self, name: str, obj: object = None, *, timeout: Timeout = None) -> Any:
        deadline = Deadline(timeout)
        sent, reply = client.start_call(self._inner, name, obj)
        try:
            if not await reactor.finished(sent, deadline.left()):
                raise client.no_reply(name, reply, timeout)
            sent.wait()
            if not await reactor.finished(reply, deadline.left()):
                raise client.no_reply(name, reply, timeout)
        except BaseException:
            client.give_up_call(sent, reply)
            raise
        return client.read_reply(name, reply)

    async def notify(self, name: str, obj: object = None) -> None:
        name = server.check_name(name)
        await _complete(functools.partial(self._inner._isend_named, CALLS, 0, name, obj), None)

    @property
    def closed(self) -> bool:
        return self._inner.closed

    @property
    def transport(self) -> str:
        return self._inner.transport

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def peer(self) -> Peer:
        return self._inner.peer

    def pending(self) -> list[Pending]:
        return self._inner.pending()

    def stats(self) -> dict[str, Any]:
        return self._inner.stats()

    async def close(self, timeout: Timeout = 30.0) -> None:
        deadline, endpoint = Deadline(timeout), self._inner._in_use()
        if endpoint is None:
            self._inner.close()
            return
        try:
            if endpoint.service is not None and not endpoint.closed:
                await _let_finish(endpoint.service, deadline.at_most(server.TIMEOUT))
        except BaseException:
            endpoint.abort()
            raise
        with Closer(endpoint) as closer:
            while not closer.is_over() and not endpoint.idle and deadline.left() != 0:
                await reactor.until(endpoint, "idle", lambda: endpoint.idle, deadline.left())
            linger, pause = Deadline(0.1), 0.0002  # the same minimum as a blocking close
            while endpoint.idle and not closer.is_over():
                if deadline.left() == linger.left() == 0:
                    break
                await asyncio.sleep(pause)
                pause = min(2 * pause, 0.01)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if shutdown.is_failure(error):
            self._inner._abort()
        else:
            await self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await _complete(self._inner.irecv, None)
        except PeerClosedError:
            raise StopAsyncIteration from None

    def __repr__(self) -> str:
        return repr(self._inner).replace("pinwire", "pinwire.aio", 1)


def _wrap_end(inner: object) -> Connection:
    if not isinstance(inner, connection.Connection):
        raise TypeError(f"it needs an end of a pair; got {type(inner).__name__}")
    return Connection(inner)


standard.add(
    Connection, Registration("pinwire.aio.Connection", operator.attrgetter("_inner"), _wrap_end)
)


@_documented_as(listener.Listener)
class Listener:
    """A `pinwire.Listener` whose `accept` is awaited."""

    def __init__(self, inner: listener.Listener) -> None:
        self._inner = inner

    @property
    def address(self) -> str:
        return self._inner.address

    async def accept(self, timeout: Timeout = None) -> Connection:
        deadline, backlog = Deadline(timeout), self._inner._source()
        taken: list[connection.Connection] = []
        try:
            while not backlog.take(taken):
                if deadline.left() == 0:
                    raise backlog.timed_out(timeout)
                await reactor.until(backlog, "ready", backlog.is_ready, deadline.left())
            return Connection(taken[0])
        except BaseException:
            backlog.put_back(taken)
            raise

    def fileno(self) -> int:
        return self._inner.fileno()

    def close(self) -> None:
        self._inner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pinwire.aio.Listener at {self.address}>"


def listen(address: Where, *, name: str | None = None, **options: Unpack[Keywords]) -> Listener:
    """Like `pinwire.listen`, but returns a listener whose `accept` is awaited."""
    return Listener(listener.listen(address, name=name, **options))


def pair(*, name: str | None = None, **options: Unpack[Keywords]) -> tuple[Connection, Connection]:
    """Like `pinwire.pair`, but returns connections whose waits are awaited."""
    first, second = blocking_pair(name=name, **options)
    return Connection(first), Connection(second)


async def connect(
    address: Where, *, timeout: Timeout = 30.0, name: str | None = None, **options: Unpack[Keywords]
) -> Connection:
    """Like `pinwire.connect`, but does not block the loop."""
    loop = asyncio.get_running_loop()
    with closing(attempts(address, timeout, resolve(options, name))) as steps:
        while True:
            try:
                sock, seconds = next(steps)
            except StopIteration as done:
                return Connection(done.value)
            if sock is None:
                await asyncio.sleep(seconds)
                continue
            readable = asyncio.Event()
            loop.add_reader(sock.fileno(), readable.set)
            timer = loop.call_later(seconds, readable.set)
            try:
                await readable.wait()
            finally:
                timer.cancel()
                loop.remove_reader(sock.fileno())
