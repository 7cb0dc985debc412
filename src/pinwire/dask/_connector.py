"""The connecting side of a Dask comm."""

import asyncio
import functools
import os
from collections.abc import Coroutine
from typing import Any

from distributed.comm.addressing import parse_host_port
from distributed.comm.core import Connector, FatalCommClosedError
from distributed.utils import ensure_ip, get_ip

from pinwire import AuthError, PinwireError, aio
from pinwire.dask import _settings
from pinwire.dask._comm import PinwireComm, log


class PinwireConnector(Connector):
    async def connect(
        self, address: str, deserialize: bool = True, **connection_args: Any
    ) -> PinwireComm:
        """Tries until Dask, which has the timeout, cancels it."""
        host, port = parse_host_port(address)
        name, key = _settings.dask_address(host, port), _settings.authkey()
        ip = await _look_up(host)
        try:
            if key is None:
                _settings.check_without_key(ip)
                where, options = _settings.shm_address(ip, port), {}
            else:
                where = _settings.tcp_address(ip, port)
                options = _settings.tcp_options(key, connection_args)
            connecting = aio.connect(where, timeout=None, name=name, **options)
            if _settings.is_loopback(ip):
                connecting = _first_of(connecting, _find_key_mismatch(ip, port, key))
            connection = await connecting
        except PinwireError as error:
            reason = f"cannot connect to {name}: {_cause_of(error)}"
            _report_once(reason)
            raise FatalCommClosedError(reason) from None
        # A connecting end has no port, since over shared memory it has no TCP connection.
        return PinwireComm(connection, _settings.dask_address(get_ip(ip), 0), name, deserialize)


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


def _cause_of(error: PinwireError) -> str:
    """Leaves out pinwire's own form of the address, which Dask's user has never seen."""
    text = str(error)
    return text.partition(": ")[2] if text.startswith("cannot connect to ") else text


@functools.lru_cache(maxsize=64)
def _report_once(reason: str) -> None:
    """A starting worker retries even a fatal error for ever, and never shows it."""
    log.error("%s", reason)
