"""The threads that complete a process group's futures, and so run their callbacks."""

import atexit
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch

Task = tuple[Callable[[], object], "torch.futures.Future[Any]"]

_JOIN_TIMEOUT = 1.0  # seconds; a callback may wait for ever, and must not hold up an exit
_current = threading.local()  # `.depth` is the number of callbacks that led to this thread
_busy: dict[threading.Thread, threading.Lock] = {}  # each is held while its thread is in PyTorch
os.register_at_fork(after_in_child=_busy.clear)


class Completer:
    """Completes futures in the order in which they were asked for.

    A callback may start a collective and wait for its future, as PowerSGD's do. Such a future is
    completed by a further thread.
    """

    def __init__(self) -> None:
        self._threads: dict[int, tuple[threading.Thread, queue.SimpleQueue[Task | None]]] = {}
        self._lock = threading.Lock()

    def future_of(
        self, wait: Callable[[], object], is_done: bool, is_ordered: bool
    ) -> "torch.futures.Future[Any]":
        """Returns a future of what `wait` returns or raises.

        Only collectives end in order. Anything else gets a thread, so that it holds nothing up.
        """
        inner: torch.futures.Future[Any] = torch.futures.Future()
        # C++ takes the argument of `set_exception` for a result, and DDP then crashes. An
        # exception from a callback is an error there too.
        outer = inner.then(_unwrap)
        if is_done:
            inner.set_result(_outcome(wait))
        elif is_ordered:
            self._tasks().put((wait, inner))
        else:
            _, tasks = _start(getattr(_current, "depth", 0))
            tasks.put((wait, inner))
            tasks.put(None)
        return outer

    def stop(self) -> None:
        with self._lock:
            threads, self._threads = list(self._threads.values()), {}
        for thread, tasks in threads:
            tasks.put(None)
            if thread is not threading.current_thread():
                thread.join(_JOIN_TIMEOUT)

    def _tasks(self) -> "queue.SimpleQueue[Task | None]":
        depth = getattr(_current, "depth", 0)
        with self._lock:
            if depth not in self._threads:
                self._threads[depth] = _start(depth + 1)
            return self._threads[depth][1]


def _start(depth: int) -> tuple[threading.Thread, "queue.SimpleQueue[Task | None]"]:
    tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
    thread = threading.Thread(None, _serve, "pinwire-futures", (tasks, depth), daemon=True)
    thread.start()
    return thread, tasks


def _serve(tasks: "queue.SimpleQueue[Task | None]", depth: int) -> None:
    _current.depth = depth
    busy = _busy[threading.current_thread()] = threading.Lock()
    while task := tasks.get():
        outcome = _outcome(task[0])
        with busy:
            task[1].set_result(outcome)
            del task, outcome
    del _busy[threading.current_thread()]


def _outcome(wait: Callable[[], object]) -> object:
    try:
        return wait()
    except Exception as error:
        return error.with_traceback(None)


def _unwrap(inner: "torch.futures.Future[Any]") -> Any:
    outcome = inner.value()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


@atexit.register
def _keep_threads_out_of_pytorch() -> None:
    """The process aborts if Python ends a daemon thread that has C++ frames on its stack."""
    for busy in _busy.copy().values():
        busy.acquire(timeout=_JOIN_TIMEOUT)
