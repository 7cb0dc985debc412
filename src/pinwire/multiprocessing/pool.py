"""The standard `Pool` on queues in shared memory, failing the task of a worker that dies.

Each task has a tag, which lies outside its pickle. So the pool knows which task a dead worker had
taken, and whose result it is that cannot be unpickled.
"""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import pool as _standard
from multiprocessing.pool import ThreadPool
from multiprocessing.process import BaseProcess
from typing import Any

from pinwire._queue.fifo import Fifo
from pinwire._queue.memory.segment import Segment
from pinwire._util.fd_limit import explain_descriptors
from pinwire.multiprocessing._fallback import fall_back
from pinwire.multiprocessing._workers import REAP_INTERVAL, describe_end, own_context, try_out
from pinwire.multiprocessing.connection import Connection, Pipe

__all__ = ["Pool", "ThreadPool"]

# As in the standard pool's pipe, which is what keeps `imap` from running through its whole input.
_TASK_BYTES = 64 << 10
# Workers wait while this much is unread, or a slow callback would let results fill the memory.
_RESULT_BYTES = 32 << 20
_MAX_TAG = 2**32 - 1


class Pool(_standard.Pool):
    """A pool of processes. The task of a worker that dies raises `BrokenProcessPool`."""

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: Any = None,
    ) -> None:
        self._state = "INIT"  # for `__del__`
        super().__init__(processes, initializer, initargs, maxtasksperchild, own_context(context))

    def _setup_queues(self) -> None:
        with explain_descriptors("a pool", 10):
            dispatcher = _Dispatcher(self.Process)
        self._inqueue, self._outqueue = dispatcher, dispatcher.results
        self._quick_put, self._quick_get = dispatcher.put_task, dispatcher.get_result
        self.Process = dispatcher.make_worker  # type: ignore[assignment,method-assign]

    def _get_sentinels(self) -> list[object]:
        """The thread that replaces workers has no need to wake for each result."""
        notifier = self._change_notifier  # type: ignore[attr-defined]
        self._inqueue.look_at_workers = lambda: notifier.put(None)
        return [notifier._reader]

    @staticmethod
    def _help_stuff_finish(inqueue: "_Dispatcher", task_handler: object, size: int) -> None:
        inqueue.stop_waiting()


class _Results:
    """The queue of results, in the shape that the standard pool and its workers expect."""

    def __init__(self, tasks: Connection) -> None:
        self.fifo = Fifo(Segment(), 0)
        self.fifo.limit(0, _RESULT_BYTES)
        self._tasks = tasks  # its end-of-file frees a waiting worker if the pool has died

    def put(self, result: tuple[int, object, object] | None) -> None:
        tag, _, outcome = result or (0, None, None)
        self.fifo.send(outcome, tag, self._tasks._peer if self.fifo.is_full() else -1)


class _Tasks:
    """One worker's side of the queue of tasks."""

    def __init__(self, reader: Connection, writer: Connection, member: int) -> None:
        self._ends, self._member = (reader, writer), member
        self._has_joined = False

    def get(self) -> tuple[Any, ...] | None:
        reader, writer = self._ends
        fifo = reader._incoming
        assert fifo is not None
        if not self._has_joined:
            self._has_joined = True
            writer.close()  # so that the pool's death is the end of the pipe
            fifo.work_as(self._member)
        fifo.last_tag = 0
        try:
            task = fifo.receive(reader._peer)
        except Exception as error:
            if not fifo.last_tag:
                raise  # no task was taken
            task = _raise, (error,), {}
        return None if task is None else (fifo.last_tag, None, *task)


def _raise(error: Exception) -> None:
    raise error


class _Dispatcher:
    """The pool's side of both queues. Its threads hold this, so this must not hold the pool."""

    def __init__(self, make_process: Callable[..., BaseProcess]) -> None:
        self._make_process = make_process
        self._reader, self._writer = Pipe(duplex=False)
        assert self._writer._outgoing is not None
        self._tasks = self._writer._outgoing
        self._tasks.limit(0, _TASK_BYTES)
        self.results = _Results(self._reader)
        try_out(self._tasks, self.results.fifo)
        self._numbers = itertools.count()
        self._unfinished: dict[int, tuple[int, int]] = {}  # each task's job and index, by its tag
        self._members: dict[BaseProcess, int] = {}
        self.look_at_workers: Callable[[], object] = lambda: None

    def put_task(self, task: tuple[Any, ...] | None) -> None:
        if task is None:
            return self._tasks.send(None, 0, -1)
        tag = next(self._numbers) % _MAX_TAG + 1
        self._unfinished[tag] = task[:2]
        try:
            self._tasks.send(task[2:], tag, -1)
        except BaseException:
            del self._unfinished[tag]
            raise

    def get_result(self) -> tuple[Any, ...] | None:
        fifo = self.results.fifo
        while True:
            fifo.last_tag = 0
            while fifo.is_empty() and not fifo.await_item(REAP_INTERVAL):
                if self._unfinished:
                    self.look_at_workers()
            try:
                outcome = fifo.receive(-1)
            except Exception as error:
                if not fifo.last_tag:
                    raise
                outcome = False, error
            if outcome is None:
                return None
            # A worker that died just after it sent its result is reported too, but later.
            if place := self._unfinished.pop(fifo.last_tag, None):
                return *place, outcome

    def make_worker(self, context: Any, *, args: tuple[Any, ...], **keywords: Any) -> BaseProcess:
        """The pool calls this whenever it has found a worker gone, and at its start."""
        for worker in [worker for worker in self._members if worker.exitcode is not None]:
            for tag in self._tasks.tags_taken_by(self._members.pop(worker)):
                if tag in self._unfinished:
                    error = BrokenProcessPool(f"{describe_end(worker)} while it had this task")
                    self.results.put((tag, None, (False, error)))
        member = self._tasks.new_worker()
        tasks = _Tasks(self._reader, self._writer, member)
        worker = self._make_process(context, args=(tasks, *args[1:]), **keywords)
        self._members[worker] = member
        return worker

    def stop_waiting(self) -> None:
        for fifo in self._tasks, self.results.fifo:
            fifo.limit(0, 0)
            fifo.wake_all()


__getattr__ = fall_back(__name__, _standard)
