"""`Queue`, `JoinableQueue` and `SimpleQueue`, as subclasses of the standard ones."""

import copyreg
import functools
import operator
from multiprocessing import queues as _standard
from multiprocessing.context import assert_spawning
from types import SimpleNamespace
from typing import Any

from pinwire._queue.ends import BaseQueue
from pinwire._queue.fifo import Fifo
from pinwire._queue.mailbox import Mailbox
from pinwire._queue.memory.segment import Segment
from pinwire._util.deadline import Timeout
from pinwire._util.fd_limit import explain_descriptors
from pinwire.multiprocessing._fallback import fall_back
from pinwire.multiprocessing.connection import Connection, _make_end

__all__ = ["JoinableQueue", "Queue", "SimpleQueue"]

_UNBOUNDED = 2**31 - 1  # what the standard `_maxsize` then is


class _SharedQueue(BaseQueue):
    def __init__(self, *, ctx: object = None) -> None:
        with explain_descriptors("a queue", 4):
            self._fifo = Fifo(Segment(), 0, Mailbox())

    def __reduce__(self) -> tuple[Any, ...]:
        return copyreg.__newobj__, (type(self),), self.__getstate__()  # type: ignore[attr-defined]

    def __getstate__(self) -> Any:
        assert_spawning(self)
        return (self._open_fifo(),)

    def __setstate__(self, state: Any) -> None:
        (self._fifo,) = state

    def empty(self) -> bool:
        """Whether the queue has no item now."""
        return self._open_fifo().is_empty()

    def close(self) -> None:
        """Lets go of the queue in this process. Its items stay for the others."""
        self._fifo = None
        for name in "_reader", "_writer":
            if end := vars(self).get(name):
                end.close()

    def _open_fifo(self) -> Fifo:
        if (fifo := self._fifo) is None:
            raise OSError("handle is closed")
        return fifo

    def _closed_error(self) -> Exception:
        return OSError("handle is closed")

    # The standard pools use these private names, and so do programs that wait for several queues.

    @functools.cached_property
    def _reader(self) -> Connection:
        return _make_end(self._fifo, None, None)

    @functools.cached_property
    def _writer(self) -> Connection:
        return _make_end(None, self._fifo, None)


class Queue(_SharedQueue, _standard.Queue):  # type: ignore[type-arg]
    """A queue for any number of processes, with no feeder thread."""

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        self._maxsize = _UNBOUNDED if maxsize <= 0 else min(operator.index(maxsize), _UNBOUNDED)
        _SharedQueue.__init__(self)
        if self._maxsize < _UNBOUNDED:
            self._open_fifo().limit(self._maxsize, 0)

    def __getstate__(self) -> Any:
        return *super().__getstate__(), self._maxsize

    def __setstate__(self, state: Any) -> None:
        self._fifo, self._maxsize = state

    def qsize(self) -> int:
        """How many items the queue has now, or had when it was closed here."""
        return self._size_at_close if self._closed else self._open_fifo().count()

    def empty(self) -> bool:
        """Whether the queue has no item now."""
        return self._size_at_close == 0 if self._closed else super().empty()

    def full(self) -> bool:
        """Whether the queue has `maxsize` items now."""
        return self.qsize() >= self._maxsize

    def close(self) -> None:
        """Lets go of the queue in this process. Its items stay for the others."""
        self._size_at_close: int = self.qsize()
        super().close()

    def join_thread(self) -> None:
        """Returns at once: an item is in shared memory by the time that `put` returns."""
        assert self._closed, f"Queue {self!r} not closed"

    def cancel_join_thread(self) -> None:
        """Does nothing, since a process never has to wait for its items when it exits."""

    @property
    def _closed(self) -> bool:
        return self._fifo is None

    def _closed_error(self) -> Exception:
        return ValueError(f"Queue {self!r} is closed")

    def _terminate_broken(self) -> None:
        self.close()


class JoinableQueue(Queue, _standard.JoinableQueue):  # type: ignore[type-arg]
    """A queue that counts the items for which no `task_done` has come."""

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        Queue.__init__(self, maxsize)
        self._tasks = self._open_fifo()  # `task_done` and `join` go on working after `close`
        self._tasks.count_tasks()

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self._tasks = self._open_fifo()

    def task_done(self) -> None:
        """Says that the work on one item is finished. Any process may call it."""
        if not self._tasks.finish_task():
            raise ValueError("task_done() called too many times")

    def join(self, timeout: Timeout = None) -> None:
        """Waits until every item has had its `task_done` or been lost with a killed consumer."""
        if not self._tasks.await_tasks(timeout):
            raise TimeoutError(f"the queue still had unfinished tasks after {timeout} s")


class SimpleQueue(_SharedQueue, _standard.SimpleQueue):  # type: ignore[type-arg]
    """A queue with no limit on its size."""

    @property
    def _rlock(self) -> object:
        """A standard `Pool` that is ending takes this to have its task queue to itself.

        It then reads while `_reader.poll()`, to unblock its writer. No writer is blocked here, and
        a worker could take the item first, so the reader is made to look empty.
        """
        return SimpleNamespace(acquire=lambda: setattr(self._reader, "poll", lambda: False))


__getattr__ = fall_back(__name__, _standard)
