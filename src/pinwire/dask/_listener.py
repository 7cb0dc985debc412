"""The listening side of a Dask comm."""

import asyncio
import inspect
import socket
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from typing import Any

from distributed import Worker
from distributed.comm.addressing import get_address_host, parse_host_port
from distributed.comm.core import BaseListener, Comm, CommClosedError
from distributed.comm.utils import ensure_concrete_host
from distributed.utils import ensure_ip, get_ip

from pinwire import ClosedError, aio
from pinwire.dask import _settings
from pinwire.dask._comm import PinwireComm, log

_tasks: set[asyncio.Task[None]] = set()  # an event loop holds its tasks only weakly


class PinwireListener(BaseListener):
    prefix = "pinwire://"  # a starting worker reads this

    def __init__(
        self,
        loc: str,
        handle_comm: Callable[[Comm], object],
        deserialize: bool,
        *,
        allow_offload: bool = True,
        default_host: str | None = None,
        default_port: int = 0,
        **connection_args: Any,
    ) -> None:
        super().__init__()
        self._host, self._port = parse_host_port(loc, default_port)
        self._handle_comm, self._connection_args = handle_comm, connection_args
        self._deserialize, self._allow_offload = deserialize, allow_offload
        self._default_host = default_host
        self._opened: ExitStack | None = None

    async def start(self) -> None:
        key = _settings.authkey()
        with ExitStack() as opened:
            listener = self._listen_here(opened) if key is None else self._listen_on_tcp(key)
            opened.enter_context(listener)
            _start_task(self._accept(listener))
            self._opened = opened.pop_all()

    def stop(self) -> None:
        opened, self._opened = self._opened, None
        if opened is not None:
            opened.close()

    @property
    def listen_address(self) -> str:
        return _settings.dask_address(self._host, self._port)

    @property
    def contact_address(self) -> str:
        host = ensure_concrete_host(self._host, self._default_host)
        return _settings.dask_address(host, self._port)

    def _listen_on_tcp(self, key: str | bytes) -> aio.Listener:
        self._default_host = self._default_host or _route_to_scheduler(self._handle_comm)
        everywhere = "::" if ":" in (self._default_host or "") else "0.0.0.0"
        self._host = ensure_ip(self._host or everywhere)
        options = _settings.tcp_options(key, self._connection_args)
        listener = aio.listen(_settings.tcp_address(self._host, self._port), **options)
        _, self._port = parse_host_port(listener.address)
        return listener

    def _listen_here(self, opened: ExitStack) -> aio.Listener:
        """Listens without a key, and so only for this user on this host."""
        self._host = ensure_ip(self._host or "127.0.0.1")
        _settings.check_without_key(self._host)
        # This socket never listens. It holds the port, which keeps the address unique. The option
        # lets it take a port that was used a moment ago, and clearing it keeps others off.
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        holder = opened.enter_context(socket.socket(family))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        try:
            holder.bind((self._host, self._port))
        except OSError as error:
            text = f"cannot listen at {self.listen_address}: {error.strerror}"
            raise OSError(error.errno, text) from None
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
        self._port = holder.getsockname()[1]
        return aio.listen(_settings.shm_address(self._host, self._port), name=self.listen_address)

    async def _accept(self, listener: aio.Listener) -> None:
        with suppress(ClosedError):
            while True:
                _start_task(self._serve(await listener.accept()))

    async def _serve(self, connection: aio.Connection) -> None:
        peer = connection.peer.address or ""
        host = parse_host_port(peer)[0] if peer.startswith("tcp://") else self._host
        addresses = self.contact_address, _settings.dask_address(host, 0)
        comm = PinwireComm(connection, *addresses, self._deserialize)
        comm.allow_offload = self._allow_offload
        if self._opened is None:  # it stopped before this task ran
            comm.abort()
            return
        try:
            await self.on_connection(comm)
        except CommClosedError as error:
            log.info("a comm ended before Dask's handshake: %s", error)
            comm.abort()
            return
        if inspect.isawaitable(handling := self._handle_comm(comm)):
            await handling


def _route_to_scheduler(handle_comm: object) -> str | None:
    """For a worker's listener, this host's address on the way to the scheduler.

    A worker passes this as `default_host`, but only to Dask's own back ends.
    """
    server = getattr(handle_comm, "__self__", None)
    if not isinstance(server, Worker):
        return None
    ip: str = get_ip(get_address_host(server.scheduler.address))
    return ip


def _start_task(coroutine: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(coroutine)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
