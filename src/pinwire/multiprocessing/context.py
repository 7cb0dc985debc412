"""The standard contexts, making pinwire's queues, pipes and pools."""

import multiprocessing
from collections.abc import Callable, Iterable
from multiprocessing import context as _standard
from typing import TYPE_CHECKING, Any

from pinwire.multiprocessing import connection, queues
from pinwire.multiprocessing._fallback import fall_back
from pinwire.multiprocessing._process import ForkServerProcess, Process, SpawnProcess

if TYPE_CHECKING:
    from pinwire.multiprocessing import pool


class BaseContext(_standard.BaseContext):
    def Pipe(self, duplex: bool = True) -> tuple[connection.Connection, connection.Connection]:
        """Returns the two ends of a pipe. Unless it is duplex, the first only receives."""
        return connection.Pipe(duplex)

    def Queue(self, maxsize: int = 0) -> queues.Queue:
        """Returns a queue for any number of processes."""
        return queues.Queue(maxsize, ctx=self.get_context())

    def JoinableQueue(self, maxsize: int = 0) -> queues.JoinableQueue:
        """Returns a queue that also has `task_done` and `join`."""
        return queues.JoinableQueue(maxsize, ctx=self.get_context())

    def SimpleQueue(self) -> queues.SimpleQueue:
        """Returns a queue that has only `put`, `get`, `empty` and `close`."""
        return queues.SimpleQueue(ctx=self.get_context())

    def Pool(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
    ) -> "pool.Pool":
        """Returns a pool of processes, which outlives the death of any of them."""
        from pinwire.multiprocessing.pool import Pool

        return Pool(processes, initializer, initargs, maxtasksperchild, self.get_context())

    def get_context(self, method: str | None = None) -> "BaseContext":  # type: ignore[override]
        """Returns the context of a start method."""
        if method is None:
            return self
        return _concrete_contexts[multiprocessing.get_context(method).get_start_method()]


class ForkContext(BaseContext, _standard.ForkContext):
    pass


class SpawnContext(BaseContext, _standard.SpawnContext):
    Process = SpawnProcess


class ForkServerContext(BaseContext, _standard.ForkServerContext):
    Process = ForkServerProcess


class DefaultContext(BaseContext):
    """Follows the standard module's start method, so that a program has only one."""

    Process = Process
    get_all_start_methods = staticmethod(multiprocessing.get_all_start_methods)
    get_start_method = staticmethod(multiprocessing.get_start_method)
    set_start_method = staticmethod(multiprocessing.set_start_method)

    def get_context(self, method: str | None = None) -> BaseContext:  # type: ignore[override]
        """Returns the context of a start method, or of the program's."""
        return super().get_context(multiprocessing.get_start_method() if method is None else method)


_concrete_contexts: dict[str, BaseContext] = {
    "fork": ForkContext(),
    "spawn": SpawnContext(),
    "forkserver": ForkServerContext(),
}
_default_context = DefaultContext()

__getattr__ = fall_back(__name__, _standard)
