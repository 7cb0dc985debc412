"""The standard `ProcessPoolExecutor`, with its calls and results on queues in shared memory.

Its manager thread sleeps on the queue of results alone, and looks at the workers now and then.
While there is room `submit` sends the call itself, which saves waking two threads.
"""

import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, process
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing import get_context
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar

from pinwire._util.interrupts import is_interrupt
from pinwire.multiprocessing._workers import REAP_INTERVAL, describe_end, own_context, try_out
from pinwire.multiprocessing.queues import Queue, SimpleQueue

_standard: Any = process  # for its private names

# Seconds between looks at the workers.
_BUSY_INTERVAL, _IDLE_INTERVAL = 0.02, 0.1

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class ProcessPoolExecutor(process.ProcessPoolExecutor):
    """Runs calls in a pool of processes, as the class of this name in `concurrent.futures` does."""

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: Any = None,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        *,
        max_tasks_per_child: int | None = None,
    ) -> None:
        if mp_context is None and max_tasks_per_child is not None:
            mp_context = get_context("spawn")
        mp_context = own_context(mp_context)
        # The base class makes a standard queue, which is dropped. Its locks would need /dev/shm.
        without_locks: Any = SimpleNamespace(
            get_start_method=mp_context.get_start_method,
            Lock=lambda: None,
            BoundedSemaphore=lambda value: None,
            SimpleQueue=_Results,
        )
        super().__init__(
            max_workers,
            without_locks,
            initializer,
            initargs,
            max_tasks_per_child=max_tasks_per_child,
        )
        self._mp_context = mp_context
        self._call_queue: Any = _Calls(self._call_queue._maxsize)
        try_out(self._call_queue._fifo, self._result_queue._fifo)  # type: ignore[arg-type,attr-defined]
        self._executor_manager_thread_wakeup: Any = _Wakeup(self)
        self._executor_manager_thread: Any = None

    def submit(
        self,
        fn: Callable[_Parameters, _Result],
        /,
        *args: _Parameters.args,
        **kwargs: _Parameters.kwargs,
    ) -> Future[_Result]:
        """Has a worker call `fn(*args, **kwargs)`, and returns a future of the result."""
        future = super().submit(fn, *args, **kwargs)
        if (manager := self._executor_manager_thread) is not None:
            manager.send_new_call()
        return future

    def _start_executor_manager_thread(self) -> None:
        if self._executor_manager_thread is None:
            if not self._safe_to_dynamically_spawn_children:  # type: ignore[attr-defined]
                self._launch_processes()  # type: ignore[attr-defined]
            manager = self._executor_manager_thread = _Manager(self)
            manager.start()
            _standard._threads_wakeups[manager] = self._executor_manager_thread_wakeup


# Calls and results travel as tuples, which take a fraction of the time of the standard classes.


class _Calls(Queue):
    def get(self, block: bool = True, timeout: Any = None) -> Any:
        call = super().get(block, timeout)
        return call and _standard._CallItem(*call)


class _Results(SimpleQueue):
    def put(self, obj: Any) -> None:  # type: ignore[override]
        if type(obj) is not int:  # the pid of a worker that was told to exit, which nobody reads
            super().put((obj.work_id, obj.exception, obj.result, obj.exit_pid))


class _Wakeup:
    """Wakes the manager with an empty result."""

    def __init__(self, executor: ProcessPoolExecutor) -> None:
        self._executor = weakref.ref(executor)
        self._writer = executor._result_queue._writer  # type: ignore[attr-defined]

    def wakeup(self) -> None:
        """The base class calls this when it shuts down, and also, needlessly here, in `submit`."""
        executor = self._executor()
        if executor is None or executor._shutdown_thread or _standard._global_shutdown:
            self.wake_now()

    def wake_now(self) -> None:
        with suppress(OSError):  # the manager has ended
            self._writer.send(None)

    def close(self) -> None:
        self._writer.close()


class _Manager(_standard._ExecutorManagerThread):  # type: ignore[misc]
    def __init__(self, executor: ProcessPoolExecutor) -> None:
        super().__init__(executor)
        self._reader = self.result_queue._reader
        self._waiting = self.work_ids_queue.queue
        self._sending = threading.RLock()  # guards `_waiting`, the pending items and the call queue
        self._next_look = self._next_reap = 0.0
        self._death = ""
        self.executor_reference: Callable[[], Any]

    def send_new_call(self) -> None:
        """Runs in `submit`. Older calls are left to the manager, where no signal can fail them."""
        if len(self._waiting) == 1 and self._sending.acquire(blocking=False):
            try:
                if self._can_send():
                    self._send_call()
            finally:
                self._sending.release()
        if self._can_send():
            self.thread_wakeup.wake_now()

    def add_call_item_to_queue(self) -> None:
        with self._sending:
            while self._can_send():
                self._send_call()

    def _can_send(self) -> bool:
        fifo = self._waiting and self.call_queue._fifo
        return bool(fifo) and not fifo.is_full()

    def _send_call(self) -> None:
        work_id = self._waiting.popleft()
        item = self.pending_work_items[work_id]
        try:
            if item.future.set_running_or_notify_cancel():
                self.call_queue.put((work_id, item.fn, item.args, item.kwargs))
            else:
                del self.pending_work_items[work_id]
        except BaseException as error:
            self.pending_work_items.pop(work_id, None)
            self.thread_wakeup.wakeup()
            if threading.current_thread() is not self and is_interrupt(error):
                _fail(item.future, error)
                raise
            text = "".join(traceback.format_exception(error))
            error.__cause__ = _standard._RemoteTraceback(f'\n"""\n{text}"""')
            _fail(item.future, error.with_traceback(None))

    def wait_result_broken_or_wakeup(self) -> tuple[Any, bool, list[str] | None]:
        while not self._has_result():
            if self._death:
                return None, True, None
            if self._can_send():
                return None, False, None
        try:
            result = self._reader.recv()
        except BaseException as error:
            return None, True, traceback.format_exception(error)
        return result and _standard._ResultItem(*result), False, None

    def _has_result(self) -> bool:
        """Waits a little for one. A worker that exits in good order has sent its result first."""
        if time.monotonic() >= self._next_look:
            ended = self._ended_workers()
            if self._reader.poll():
                return True
            if ended:
                ended[0].join(1)
                self._death = describe_end(ended[0])
                return False
            self._next_look = time.monotonic() + _BUSY_INTERVAL
        return bool(
            self._reader.poll(_BUSY_INTERVAL if self.pending_work_items else _IDLE_INTERVAL)
        )

    def _ended_workers(self) -> list[BaseProcess]:
        workers = {worker.sentinel: worker for worker in list(self.processes.values())}
        ended = [workers[sentinel] for sentinel in wait(list(workers), 0)]
        if not ended and time.monotonic() >= self._next_reap:
            ended = [worker for worker in workers.values() if worker.exitcode is not None]
            self._next_reap = 0.0 if ended else time.monotonic() + REAP_INTERVAL
        return ended

    def flag_executor_shutting_down(self) -> None:
        with self._sending:
            super().flag_executor_shutting_down()

    def terminate_broken(self, cause: list[str] | None) -> None:
        with self._sending:
            self._waiting = ()
            if not self._death:
                return super().terminate_broken(cause)  # type: ignore[no-any-return]
            # The base class says only that some process ended, so the futures are failed here.
            refusal = f"A child process terminated abruptly ({self._death}), "
            self._refuse_calls(refusal + "the process pool is not usable anymore")
            error = BrokenProcessPool(
                f"A process in the process pool was terminated abruptly ({self._death}) while the "
                "future was running or pending."
            )
            while self.pending_work_items:
                work_id = next(iter(self.pending_work_items))
                _fail(self.pending_work_items.pop(work_id).future, error)
            self.executor_reference = lambda: None  # or it would replace the reason
            super().terminate_broken(cause)

    def _refuse_calls(self, reason: str) -> None:
        with self.shutdown_lock:
            if (executor := self.executor_reference()) is not None:
                executor._broken, executor._shutdown_thread = reason, True


def _fail(future: Future[Any], error: BaseException) -> None:
    with suppress(InvalidStateError):  # it was cancelled
        future.set_exception(error)
