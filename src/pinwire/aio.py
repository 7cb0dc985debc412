"""The same calls, awaited, on asyncio or uvloop. Cancelling a receive loses no message."""

from pinwire._api.aio.connection import Connection, Listener, Message, connect, listen, pair

__all__ = ["Connection", "Listener", "Message", "connect", "listen", "pair"]
