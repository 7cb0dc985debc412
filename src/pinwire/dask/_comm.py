"""A Dask comm over one connection. The frames of a Dask message travel as one pinwire message."""

import logging
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import closing, suppress
from typing import Any

import dask.config
from dask.utils import parse_bytes
from distributed.comm.core import Comm, CommClosedError
from distributed.comm.utils import from_frames, to_frames
from distributed.utils import ensure_memoryview

from pinwire import PinwireError, aio
from pinwire.dask._settings import patience

log = logging.getLogger("distributed.comm.pinwire")  # so that it shows among Dask's own logs

Frame = bytes | memoryview


class PinwireComm(Comm):
    """It is made from a connection, or from a function that its first write calls to get one.

    That write is Dask's handshake, so Dask hands the comm to nobody before then.
    """

    def __init__(
        self,
        source: aio.Connection | Callable[[], Awaitable[aio.Connection]],
        local_address: str,
        peer_address: str,
        deserialize: bool,
    ) -> None:
        super().__init__(deserialize=deserialize)
        # Dask's `connect` reads these two by name.
        self._local_addr, self._peer_addr = local_address, peer_address
        self._extra_info: dict[str, Any] = {}
        self._is_reading = False
        self._connect: Callable[[], Awaitable[aio.Connection]] | None = None
        if isinstance(source, aio.Connection):
            self._adopt(source)
        else:
            self._connect = source

    def _adopt(self, connection: aio.Connection) -> None:
        self._connection, self._connect = connection, None
        self._extra_info.update(
            transport=connection.transport, encrypted="tls" in connection.stats()
        )

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    @property
    def same_host(self) -> bool:
        return self._extra_info.get("transport") == "shm" or super().same_host

    @property
    def extra_info(self) -> dict[str, Any]:
        return self._extra_info

    async def read(self, deserializers: Any = None) -> Any:
        self._is_reading = True
        try:
            frames = _unpack(await self._connection.recv())
        except BaseException as error:
            # Even a cancelled read ends the comm. Otherwise a pool would hand it out again, and
            # the next caller would get the reply to this one's question.
            self.abort()
            if isinstance(error, PinwireError):
                raise CommClosedError(f"in {self!r}: {error}") from error
            raise
        finally:
            self._is_reading = False
        try:
            return await from_frames(frames, self.deserialize, deserializers, self.allow_offload)
        except EOFError as error:
            self.abort()
            raise CommClosedError(f"in {self!r}: a message was cut short") from error

    async def write(self, msg: Any, serializers: Any = None, on_error: Any = "message") -> int:
        """Never waits for the peer, since in Dask both sides may write before they read."""
        if self._connect is not None:
            self._adopt(await self._connect())
        if self._connection.closed:
            raise CommClosedError(f"{self!r} is closed")
        options = self.handshake_options
        frames = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers,
            on_error=on_error,
            context={"sender": self.local_info, "recipient": self.remote_info, **options},
            # The receiver would have to copy the shards of a buffer together. Only a compressor
            # needs them.
            frame_split_size=_shard_size() if options.get("compression") else sys.maxsize,
        )
        frames = [frame if type(frame) is bytes else ensure_memoryview(frame) for frame in frames]
        try:
            # Most messages are one small frame, which takes the fast path if it is sent bare.
            sending = self._connection.isend(frames if len(frames) > 1 else frames[0])
            if sending.done():
                sending.wait()
        except PinwireError as error:
            raise CommClosedError(f"in {self!r}: {error}") from error
        return sum(map(len, frames))

    async def close(self) -> None:
        try:
            await self._connection.close(patience())
        except TimeoutError as error:
            log.warning("%s", error)
        except PinwireError:
            pass  # the peer is gone, so there is nobody to flush to

    def abort(self) -> None:
        # Dask's servers abort a comm right after their last reply, and count on its arrival. The
        # first step of a close hands that to the kernel, and the rest is only waiting. Outside an
        # event loop, that waiting is a RuntimeError.
        with suppress(PinwireError, TimeoutError, RuntimeError):
            _run_without_waiting(self._connection.close(0))

    def closed(self) -> bool:
        """Also true once the peer is gone and all is read, so that a pool drops an idle comm."""
        if self._connect is not None:
            return True  # it has yet to open
        connection = self._connection
        try:
            if not (connection.closed or self._is_reading) and connection.poll():
                _run_without_waiting(connection.probe())
        except PinwireError:
            self.abort()  # Dask does not close a comm that says it is closed
        return connection.closed


def _shard_size() -> int:
    return parse_bytes(dask.config.get("distributed.comm.shard"))


def _unpack(message: Any) -> list[Frame]:
    """The frames of a received message. Each buffer is writable, aligned and freed by itself."""
    if type(message) is bytes:
        return [message]
    frames: list[Frame] = []
    seen = set()
    for part in message:
        if type(part) is bytes:
            frames.append(part)
        else:
            # A buffer that was sent twice arrives as one array, but Dask's values are independent.
            frames.append(memoryview(part.copy() if id(part) in seen else part))
            seen.add(id(part))
    return frames


def _run_without_waiting(coroutine: Coroutine[Any, Any, Any]) -> None:
    """Runs a coroutine from a plain function, and cancels it where it would first wait."""
    with closing(coroutine), suppress(StopIteration):
        coroutine.send(None)
