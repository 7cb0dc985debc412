"""The compiled methods of the queues and of a pipe's ends, which run no interpreted code.

Each call holds references of its own, so `close` in another thread frees nothing under it.
"""

from multiprocessing.reduction import ForkingPickler
from queue import Empty, Full

import cython
from cython import bint, cast
from cython.cimports.libc.stdint import INT64_MAX, int64_t
from cython.cimports.pinwire._queue.fifo import Fifo
from cython.cimports.pinwire._queue.items.decoding import read_raw
from cython.cimports.pinwire._queue.memory.heap import block_of
from cython.cimports.pinwire._queue.waiting import read_deadline


@cython.cclass
class BaseQueue:
    """`_fifo` is None once it is closed, and `_closed_error` then says what to raise."""

    def put(
        self, obj: object, block: bint = True, timeout: object = None, *, copy: bint = True
    ) -> None:
        """Puts a snapshot of `obj`, or raises `queue.Full`.

        With `copy=False` the consumer gets views of the shared arrays in it.
        """
        fifo = self._fifo
        if fifo is None:
            raise self._closed_error()
        if not fifo.put(obj, copy, 0, read_deadline(timeout) if block else 0, -1):
            raise Full

    def get(self, block: bint = True, timeout: object = None) -> object:
        """Removes and returns the oldest item, or raises `queue.Empty`."""
        fifo = self._fifo
        if fifo is None:
            raise self._closed_error()
        block_id = fifo.take(read_deadline(timeout) if block else 0, -1)
        if not block_id:
            raise Empty
        return fifo.load(block_id)


@cython.cclass
class BaseConnection:
    """A direction that it lacks is None, and so are both once it is closed."""

    def _attach(self, incoming: Fifo | None, outgoing: Fifo | None, socket: object) -> None:
        self._peer = -1 if socket is None else socket.fd
        self._incoming, self._outgoing, self._socket = incoming, outgoing, socket

    def send(self, obj: object) -> None:
        """Sends a picklable object."""
        fifo, _socket = outgoing_of(self), self._socket
        fifo.put(obj, True, 0, INT64_MAX, self._peer)

    def recv(self) -> object:
        """Returns the next object, or raises `EOFError` if nobody has the other end any more."""
        fifo, _socket = incoming_of(self), self._socket
        return fifo.load(fifo.take(INT64_MAX, self._peer))

    def poll(self, timeout: object = 0.0) -> bool:
        """Whether a receive would not wait. A timeout of None waits for that."""
        fifo, _socket = incoming_of(self), self._socket
        deadline: int64_t = read_deadline(timeout)
        return cast(bint, fifo.poll(deadline, self._peer))

    def _send_bytes(self, data: object) -> None:
        fifo, _socket = outgoing_of(self), self._socket
        fifo.put_raw(data, self._peer)

    def _take_bytes(self) -> bytes:
        """What `send` sent comes as its pickle, as it does from a standard pipe."""
        fifo, _socket = incoming_of(self), self._socket
        block_id = fifo.take(INT64_MAX, self._peer)
        if block_of(fifo.heap, block_id).is_raw:
            return read_raw(fifo.heap, block_id)
        return bytes(ForkingPickler.dumps(fifo.load(block_id)))


@cython.cfunc
@cython.inline
def incoming_of(end: BaseConnection) -> Fifo:
    if end._incoming is None:
        raise OSError("handle is closed" if end._outgoing is None else "connection is write-only")
    return end._incoming


@cython.cfunc
@cython.inline
def outgoing_of(end: BaseConnection) -> Fifo:
    if end._outgoing is None:
        raise OSError("handle is closed" if end._incoming is None else "connection is read-only")
    return end._outgoing
