"""The connecting side of a Dask comm."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any

from distributed.comm.addressing import parse_host_port
from distributed.comm.core import CommClosedError, Connector, FatalCommClosedError
from distributed.utils import ensure_ip, get_ip

from pinwire import AuthError, PinwireError, aio
from pinwire.dask import _settings
from pinwire.dask._comm import PinwireComm, log


class PinwireConnector(Connector):
    async def connect(
        self, address: str, deserialize: bool = True, **connection_args: Any
    ) -> PinwireComm:
        """Raises TimeoutError, on which Dask tries again, unless a listener is there.

        With TCP the listener's kernel answers, and Dask's handshake then has no timeout. pinwire's
        handshake needs the listener's GIL, which a task may hold for minutes. So with a slow
        listener, it is left to the comm's first write, which is beyond Dask's timeout.
        """
        host, port = parse_host_port(address)
        ip, name = await _look_up(host), _settings.dask_address(host, port)
        attempt = functools.partial(_attempt, ip, port, name, connection_args)
        seconds = _settings.connect_timeout() / 6  # Dask cancels its first attempt after a fifth
        source = await attempt(seconds) or functools.partial(_wait_for_answer, attempt, seconds)
        # A connecting end has no port, since over shared memory it has no TCP connection.
        return PinwireComm(source, _settings.dask_address(get_ip(ip), 0), name, deserialize)


async def _attempt(
    ip: str, port: int, name: str, connection_args: Mapping[str, Any], seconds: float
) -> aio.Connection | None:
    """Returns None if a listener is there, but has not finished the handshake in time."""
    key = _settings.authkey()
    try:
        if key is None:
            _settings.check_without_key(ip)
            where, options = _settings.shm_address(ip, port), {}
        else:
            where = _settings.tcp_address(ip, port)
            options = _settings.tcp_options(key, connection_args)
        connecting = aio.connect(where, timeout=seconds, name=name, **options)
        if _settings.is_loopback(ip):
            connecting = _first_of(connecting, _find_key_mismatch(ip, port, key))
        return await connecting
    except TimeoutError as error:
        if _cause_of(error) == "the listener does not answer":
            return None
        raise TimeoutError(f"cannot connect to {name}: {_cause_of(error)}") from None
    except PinwireError as error:
        reason = f"cannot connect to {name}: {_cause_of(error)}"
        _report_once(reason)
        raise FatalCommClosedError(reason) from None


async def _wait_for_answer(
    attempt: Callable[[float], Awaitable[aio.Connection | None]], seconds: float
) -> aio.Connection:
    """Tries for as long as the listener is there.

    The attempts get longer, so that even a very slow handshake fits into one.
    """
    try:
        while (connection := await attempt(seconds := 2 * seconds)) is None:
            pass
    except TimeoutError as error:
        raise CommClosedError(str(error)) from None
    return connection


async def _look_up(host: str) -> str:
    """Resolves a name as the listener does, and on a thread, since that may take seconds."""
    ip: str
    if ":" in host or host.replace(".", "").isdigit():
        ip = ensure_ip(host)
    else:
        ip = await asyncio.to_thread(ensure_ip, host)
    return ip


async def _find_key_mismatch(ip: str, port: int, key: str | bytes | None) -> aio.Connection:
    """Raises if only one side has a key, and otherwise waits until it is cancelled.

    Such a listener is at the other kind of address, so this side would wait for it in vain.
    """
    await asyncio.sleep(0.05)  # most connections are made by then, and so pay nothing for this
    if key is None:
        elsewhere = _settings.tcp_address(ip, port)
        problem = f"it has a key and this process has none: {_settings.HOW_TO_SET_KEY}"
    else:
        elsewhere = _settings.shm_address(ip, port)
        problem = "this process has a key and the listener has none: give both the same, or neither"
    try:
        # Any listener refuses a random key, and so shows that it is there.
        return await aio.connect(
            elsewhere, timeout=None, authkey=os.urandom(32), transport="auto", provider="none"
        )
    except AuthError:
        raise AuthError(problem) from None


async def _first_of(*attempts: Coroutine[Any, Any, aio.Connection]) -> aio.Connection:
    """Returns or raises what the first attempt to end does, and cancels the others."""
    tasks = [asyncio.create_task(attempt) for attempt in attempts]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()


def _cause_of(error: Exception) -> str:
    """Leaves out pinwire's own form of the address, which Dask's user has never seen."""
    text = str(error)
    return text.partition(": ")[2] if text.startswith(("cannot connect", "could not ")) else text


@functools.lru_cache(maxsize=64)
def _report_once(reason: str) -> None:
    """A starting worker retries even a fatal error for ever, and never shows it."""
    log.error("%s", reason)
