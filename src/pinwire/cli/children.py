"""A function run in a forked process, which reports to its parent and prints nothing."""

import ctypes
import multiprocessing
import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Self

TIMEOUT = 20.0  # seconds; only something that is broken takes this long
_PR_SET_PDEATHSIG = 1


class ChildError(Exception):
    """The child raised, died or did not answer."""

    killed_by: int | None = None


class Child:
    """Runs from the start of a `with` block, and is killed at its end."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._function, self._args, self._parent = function, args, os.getpid()

    def __enter__(self) -> Self:
        self._answers, theirs = multiprocessing.Pipe(duplex=False)
        self._process = multiprocessing.get_context("fork").Process(target=self._run, args=[theirs])
        # Ctrl-C reaches the whole process group. The child keeps it blocked, and the parent handles
        # it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            try:
                self._process.start()
            finally:
                theirs.close()
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.pid is not None:
            self._process.kill()
            self._process.join()
        self._process.close()
        self._answers.close()

    def _run(self, answers: Connection) -> None:
        self._answers.close()
        _die_with(self._parent)
        try:
            answer = True, self._function(*self._args)
        except Exception as error:
            answer = False, describe(error)
        with suppress(OSError):  # the parent is gone
            answers.send(answer)
        os._exit(0)  # skip closing the connections, which would wait for their peers

    def result(self, timeout: float = TIMEOUT) -> Any:
        if not self._answers.poll(timeout):
            raise ChildError(f"a child process did not answer within {timeout:g} s")
        try:
            returned, value = self._answers.recv()
        except EOFError:
            raise self._death() from None
        if not returned:
            raise ChildError(value)
        return value

    def _death(self) -> ChildError:
        self._process.join()
        code = self._process.exitcode or 0
        if code >= 0:
            return ChildError(f"a child process exited with status {code}")
        error = ChildError(f"a child process died of signal {-code} ({signal.strsignal(-code)})")
        error.killed_by = -code
        return error


def _die_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # the parent died before the prctl
        os._exit(1)


def in_child(function: Callable[..., object], *args: object) -> Any:
    """Makes a call in a child, since it might change this process, hang it or get it killed."""
    with Child(_quietly, function, *args) as child:
        return child.result()


def _quietly(function: Callable[..., object], *args: object) -> object:
    """Calls the function without core dumps or stdout.

    A crash or a seccomp filter's SIGSYS then leaves no core file, and a driver's prints cannot
    corrupt the JSON output.
    """
    with suppress(OSError, ValueError):  # a sandbox may deny these too
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    return function(*args)


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, ChildError) else f"{type(error).__name__}: {error}"
