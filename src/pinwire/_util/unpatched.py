"""Native threads, polling and sockets, even where gevent has patched the standard modules.

pinwire's threads must run while the user's code blocks, so they cannot be greenlets.
"""

import _socket
import _thread
import importlib.util
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING, Self


def _pristine(name: str) -> ModuleType:
    """Loads a second, unpatched instance of one of the interpreter's built-in modules."""
    spec = importlib.import_module(name).__spec__
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import select as select
    from socket import socket as Socket
    from threading import RLock as RLock
else:
    select, RLock = _pristine("select"), _thread.RLock

    class Socket(_socket.socket):
        """The parts of `socket.socket` that pinwire uses."""

        def accept(self) -> tuple["Socket", object]:
            fd, address = self._accept()
            return Socket(self.family, fileno=fd), address

        def __enter__(self) -> Self:
            return self

        def __exit__(self, *error: object) -> None:
            self.close()


__all__ = ["RLock", "Socket", "Wakeup", "select", "socket_pair", "start_thread"]


class Wakeup:
    """Ends one thread's wait, or else its next. Any thread or signal handler may call `set`.

    `SimpleQueue.get` would not do: it can wait for ever if its timeout runs out as it starts.
    """

    def __init__(self) -> None:
        is_patched = not inspect.isbuiltin(_thread.allocate_lock)
        self._lock = (_pristine("_thread") if is_patched else _thread).allocate_lock()
        self._lock.acquire()

    def set(self) -> None:
        with suppress(RuntimeError):  # it is set already
            self._lock.release()

    def wait(self, seconds: float) -> bool:
        return bool(self._lock.acquire(timeout=seconds))


def socket_pair() -> list[Socket]:
    return [Socket(fileno=end.detach()) for end in _socket.socketpair()]


def start_thread(target: Callable[[], object], name: str) -> None:
    """Starts a native daemon thread."""
    if inspect.isbuiltin(_thread.start_new_thread):
        threading.Thread(target=target, name=name, daemon=True).start()
    else:
        _pristine("_thread").start_new_thread(target, ())
