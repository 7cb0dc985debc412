"""Closing: when asked to, when a connection is dropped, and when the process exits.

A crash must never look like the end of the data, so each of these first asks how things ended.
"""

import atexit
import dis
import inspect
import multiprocessing.util
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Protocol

from pinwire._api import closing
from pinwire._api.endpoint import Endpoint, open_endpoints
from pinwire._api.pair_end import PairEnd, unused_ends
from pinwire._log import log
from pinwire._util.deadline import Deadline, Timeout
from pinwire.errors import ClosedError, PeerClosedError, PeerLostError

EXIT_TIMEOUT = 30.0


class OpenGroup(Protocol):
    def close(self, has_crashed: bool) -> None: ...


exit_hooks: list[Callable[[], None]] = []
open_groups: set[OpenGroup] = set()
_child_failed = False


def close(endpoint: Endpoint, timeout: Timeout) -> None:
    deadline = Deadline(timeout)
    if endpoint.service is not None and not endpoint.closed:
        endpoint.service.let_finish(deadline)
    closing.close(endpoint, deadline.left())


def drop(unused: PairEnd | None, endpoint: Endpoint | None) -> None:
    """Closes a connection that nothing refers to any more, or aborts it during a crash."""
    if endpoint is None:
        if unused is not None and not unused.closed:
            unused.close(not is_crashing())
    elif not endpoint.shut:
        if is_crashing():
            endpoint.abort()
        else:
            endpoint.abandon()


def is_failure(error: object) -> bool:
    """Whether `error` is a crash. GeneratorExit and sys.exit(0) are not."""
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None and not isinstance(error, GeneratorExit)


def is_crashing() -> bool:
    """Whether the target of this thread, or of this multiprocessing child, has failed.

    No public API reports this in time. `Thread._bootstrap_inner` runs finalisers only when it
    releases an uncaught exception, and a child's exit code is a local of `_bootstrap` until the
    very end.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    if frame is not None and frame.f_code.co_qualname == "Thread._bootstrap_inner":
        return True
    while frame is not None and multiprocessing.parent_process() is not None:
        if frame.f_code is BaseProcess._bootstrap.__code__:  # type: ignore[attr-defined]
            return bool(frame.f_locals.get("exitcode"))
        frame = frame.f_back
    return _child_failed


def _note_outcome() -> None:
    global _child_failed
    _child_failed = is_crashing()


def _hush_daemon_threads() -> None:
    """Hides the errors that daemon threads get when the exit closes their connections."""
    report = threading.excepthook

    def report_others(failure: threading.ExceptHookArgs) -> None:
        if not issubclass(failure.exc_type, ClosedError | PeerClosedError):
            report(failure)

    threading.excepthook = report_others


def _main_has_failed() -> bool:
    """Whether an uncaught exception has ended the main program.

    `sys.last_traceback` is also set for errors that a program survives, as by tkinter. The fatal
    one starts in the program's outermost frame, which got no further.
    """
    last = getattr(sys, "last_traceback", None)
    if last is None or hasattr(sys, "ps1"):
        return False
    frame, code = last.tb_frame, last.tb_frame.f_code
    if frame.f_back is not None or code.co_name not in ("<module>", "_run_module_as_main"):
        return False
    operation, argument = code.co_code[frame.f_lasti : frame.f_lasti + 2]
    name = dis.opname[operation]
    raised_again = name == "RERAISE" or (name == "RAISE_VARARGS" and not argument)
    return raised_again or frame.f_lasti == last.tb_lasti


def _close_all() -> None:
    clean = not (_child_failed or (multiprocessing.parent_process() is None and _main_has_failed()))
    _hush_daemon_threads()
    for group in list(open_groups):
        group.close(not clean)
    for hook in exit_hooks:
        hook()
    for unused in list(unused_ends):
        unused.close(clean)
    endpoints = list(open_endpoints)
    try:
        if clean:
            _close_together(endpoints)
    finally:
        for endpoint in endpoints:
            endpoint.shut_down(False)


def _close_together(endpoints: list[Endpoint]) -> None:
    """Closes all endpoints at once, since the peer of one may be waiting for another to close."""
    deadline = Deadline(EXIT_TIMEOUT)
    for endpoint in endpoints:
        if endpoint.service is not None and not endpoint.closed:
            endpoint.service.let_finish(deadline)
    closers = {closing.Closer(endpoint).__enter__() for endpoint in endpoints}
    pause = 0.0001
    while closers:
        for closer in [one for one in closers if one.is_over() or not deadline.left()]:
            closers.remove(closer)
            try:
                closer.__exit__(None, None, None)
            except (TimeoutError, PeerLostError) as error:
                log.warning("at exit: %s", error)
        time.sleep(pause if closers else 0)
        pause = min(2 * pause, 0.01)


class _AfterExitHandlers:
    """Closes everything after all exit handlers have run, whatever their order of registration.

    atexit releases its handlers only then, while the interpreter is still intact.
    """

    is_due = False

    def __call__(self) -> None:
        self.is_due = True

    def __del__(self) -> None:
        if self.is_due:
            _close_all()


def _before_joining_children() -> None:
    """Closes connections before multiprocessing joins children that may be waiting on them.

    In a multiprocessing child that was not spawned, this is also the last chance to close, because
    such a child leaves by os._exit.
    """
    global _child_failed
    is_child = multiprocessing.parent_process() is not None
    if is_child:
        if open_endpoints or unused_ends or open_groups:
            # Before Python 3.13 a child gets here while its other threads still run.
            threading._shutdown()  # type: ignore[attr-defined]
        _child_failed |= is_failure(sys.exception())
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(inspect.currentframe()))
    if (is_child and "spawn_main" not in callers) or multiprocessing.active_children():
        _close_all()


def _register_with_multiprocessing(_: object = None) -> None:
    multiprocessing.util.Finalize(None, _before_joining_children, exitpriority=0)


_register_with_multiprocessing()
multiprocessing.util.register_after_fork(_close_all, _register_with_multiprocessing)
atexit.register(_AfterExitHandlers())
with suppress(RuntimeError):  # the interpreter is exiting already
    threading._register_atexit(_note_outcome)  # type: ignore[attr-defined]
