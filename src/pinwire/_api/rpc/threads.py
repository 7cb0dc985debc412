"""The threads that run overlapping calls. They start on demand, and end when they fall idle."""

from collections.abc import Callable

from pinwire._util.unpatched import RLock, Wakeup, start_thread

IDLE_TIMEOUT = 0.5  # seconds

Task = Callable[[], None]


class ThreadPool:
    """Runs every task at once. The handlers' `concurrency` is what limits the threads."""

    def __init__(self) -> None:
        self._guard = RLock()
        self._idle: dict[Wakeup, list[Task]] = {}  # each waiting thread, and its empty inbox

    def submit(self, task: Task) -> None:
        with self._guard:
            if self._idle:
                wakeup, inbox = self._idle.popitem()  # the latest, so that spare threads end
                inbox.append(task)
                wakeup.set()
                return
        inbox = [task]
        start_thread(lambda: self._work(inbox), "pinwire-call")

    def _work(self, inbox: list[Task]) -> None:
        while inbox:
            inbox.pop()()
            wakeup = Wakeup()
            with self._guard:
                self._idle[wakeup] = inbox
            wakeup.wait(IDLE_TIMEOUT)
            with self._guard:
                self._idle.pop(wakeup, None)
