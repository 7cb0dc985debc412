"""The threads that run overlapping calls. They start on demand, and end when they fall idle."""

from _queue import Empty, SimpleQueue  # gevent patches `queue`, but not this
from collections.abc import Callable

from pinwire._util.unpatched import RLock, start_thread

IDLE_TIMEOUT = 0.5  # seconds


class ThreadPool:
    """Runs every task at once. The handlers' `concurrency` is what limits the threads."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._guard = RLock()
        self._idle = 0  # the waiting threads, less the tasks that are queued for them

    def submit(self, task: Callable[[], None]) -> None:
        with self._guard:
            if self._idle:
                self._idle -= 1
            else:
                start_thread(self._work, "pinwire-call")
            self._tasks.put(task)

    def _work(self) -> None:
        while True:
            try:
                task = self._tasks.get(timeout=IDLE_TIMEOUT)
            except Empty:
                with self._guard:
                    if self._idle:
                        self._idle -= 1
                        return
                continue
            task()
            del task  # it holds the call's arrays
            with self._guard:
                self._idle += 1
