"""`multiprocessing`, with its queues, pipes and pools in shared memory.

    import pinwire.multiprocessing as mp

Every other name is the standard module's own. docs/migrating.md lists the differences.
"""

import importlib as _importlib
import importlib.util as _importlib_util
import multiprocessing as _standard
import typing as _typing
from multiprocessing import (
    Array,
    AuthenticationError,
    Barrier,
    BoundedSemaphore,
    BufferTooShort,
    Condition,
    Event,
    Lock,
    ProcessError,
    RawArray,
    RawValue,
    RLock,
    Semaphore,
    TimeoutError,
    Value,
    active_children,
    allow_connection_pickling,
    cpu_count,
    current_process,
    freeze_support,
    get_all_start_methods,
    get_logger,
    get_start_method,
    log_to_stderr,
    parent_process,
    reducer,
    set_executable,
    set_forkserver_preload,
    set_start_method,
)

from pinwire.multiprocessing._process import Process
from pinwire.multiprocessing.context import _default_context

if _typing.TYPE_CHECKING:
    from pinwire.multiprocessing._executor import ProcessPoolExecutor

JoinableQueue = _default_context.JoinableQueue
Manager = _default_context.Manager
Pipe = _default_context.Pipe
Pool = _default_context.Pool
Queue = _default_context.Queue
SimpleQueue = _default_context.SimpleQueue
get_context = _default_context.get_context

__all__ = [
    "Array",
    "AuthenticationError",
    "Barrier",
    "BoundedSemaphore",
    "BufferTooShort",
    "Condition",
    "Event",
    "JoinableQueue",
    "Lock",
    "Manager",
    "Pipe",
    "Pool",
    "Process",
    "ProcessError",
    "ProcessPoolExecutor",
    "Queue",
    "RLock",
    "RawArray",
    "RawValue",
    "Semaphore",
    "SimpleQueue",
    "TimeoutError",
    "Value",
    "active_children",
    "allow_connection_pickling",
    "cpu_count",
    "current_process",
    "freeze_support",
    "get_all_start_methods",
    "get_context",
    "get_logger",
    "get_start_method",
    "log_to_stderr",
    "parent_process",
    "reducer",
    "set_executable",
    "set_forkserver_preload",
    "set_start_method",
]

if not _typing.TYPE_CHECKING:  # which would then accept any name

    def __getattr__(name: str) -> object:
        """Imports the pools on first use, and finds the standard constants and submodules."""
        if name == "ProcessPoolExecutor":
            return _importlib.import_module(f"{__name__}._executor").ProcessPoolExecutor
        if name == "pool":
            return _importlib.import_module(f"{__name__}.pool")
        if name.isidentifier() and not name.startswith("_"):
            if hasattr(_standard, name):
                return getattr(_standard, name)
            if _importlib_util.find_spec(f"multiprocessing.{name}"):
                return _importlib.import_module(f"multiprocessing.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
