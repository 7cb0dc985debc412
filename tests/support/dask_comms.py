"""Dask comms on pinwire, all on loopback."""

import asyncio
import functools
from contextlib import asynccontextmanager

from distributed.comm import connect, listen

from support.peers import PATIENCE

ANY_PORT, KEY, KEY_SETTING = "pinwire://127.0.0.1", "a key", "distributed.comm.pinwire.authkey"


def awaited(test):
    """Runs a coroutine as a test."""

    @functools.wraps(test)
    def run(**arguments):
        asyncio.run(asyncio.wait_for(test(**arguments), PATIENCE))

    return run


@asynccontextmanager
async def comm_pair(address=ANY_PORT, listening=None, connecting=None):
    """The connecting end and the accepted one. The two dicts are Dask's connection arguments."""
    accepted = asyncio.Queue()
    async with listen(address, accepted.put, **listening or {}) as listener:
        ends = await connect(listener.contact_address, **connecting or {}), await accepted.get()
    try:
        yield ends
    finally:
        for end in ends:
            end.abort()


def extra_info(kind):
    """What a comm says of itself. `kind` is its transport, or "tls" for an encrypted socket."""
    return {"transport": kind.replace("tls", "socket"), "encrypted": kind == "tls"}


async def soon(test):
    while not test():
        await asyncio.sleep(0.002)
