"""The connecting side of a Dask comm."""

import asyncio
import functools
import os
from contextlib import suppress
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
            if _settings.is_loopback(ip):
                await _check_that_keys_agree(ip, port, key)
            if key is None:
                _settings.check_without_key(ip)
                where, options = _settings.shm_address(ip, port), {}
            else:
                where = _settings.tcp_address(ip, port)
                options = _settings.tcp_options(key, connection_args)
            connection = await aio.connect(where, timeout=None, name=name, **options)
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


async def _check_that_keys_agree(ip: str, port: int, key: str | bytes | None) -> None:
    """Raises if only one side has a key.

    The listener is then at the other kind of address, and this side would wait for it in vain.
    """
    if key is None:
        elsewhere = _settings.tcp_address(ip, port)
        problem = f"it has a key and this process has none: {_settings.HOW_TO_SET_KEY}"
    else:
        elsewhere = _settings.shm_address(ip, port)
        problem = "this process has a key and the listener has none: give both the same, or neither"
    try:
        with suppress(TimeoutError):  # nothing listens there, which is as it should be
            await aio.connect(elsewhere, timeout=0, authkey=os.urandom(32), transport="auto")
    except AuthError:
        raise AuthError(problem) from None


def _cause_of(error: PinwireError) -> str:
    """Leaves out pinwire's own form of the address, which Dask's user has never seen."""
    text = str(error)
    return text.partition(": ")[2] if text.startswith("cannot connect to ") else text


@functools.lru_cache(maxsize=64)
def _report_once(reason: str) -> None:
    """A starting worker retries even a fatal error for ever, and never shows it."""
    log.error("%s", reason)
