"""Closing: when asked to, when a connection is dropped, and when the process exits.

A crash must never look like the end of the data, so each of these first asks how things ended.
"""

import atexit
import inspect
import multiprocessing.util
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess

from pinwire._api.arguments import Deadline
from pinwire._api.endpoint import Endpoint, open_endpoints
from pinwire._api.reports import log
from pinwire._api.unused import Unused, unused_ends
from pinwire.errors import ClosedError, PeerClosedError

EXIT_TIMEOUT = 30.0

exit_hooks: list[Callable[[], None]] = []
_child_failed = False


def close(endpoint: Endpoint, timeout: float | None) -> None:
    deadline = Deadline(timeout)
    if endpoint.service is not None and not endpoint.closed:
        endpoint.service.let_finish(deadline)
    endpoint.close(deadline.left())


def drop(unused: Unused | None, endpoint: Endpoint | None) -> None:
    """For a connection that nothing refers to any more."""
    if endpoint is None:
        if unused is not None and not unused.closed:
            unused.close(not _is_crashing())
    elif not endpoint.shut:
        if _is_crashing():
            endpoint.shut_down(False)
        else:
            endpoint.abandon()


def is_failure(error: object) -> bool:
    """A generator that is closed early, or sys.exit(0), is no crash."""
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None and not isinstance(error, GeneratorExit)


def _is_crashing() -> bool:
    """Whether the target of this thread, or of this multiprocessing child, has failed.

    Nothing public says so in time. A thread's own frame frees things only when it lets go of an
    uncaught exception, and a child's exit code is a local of `_bootstrap` until the very end.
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
    _child_failed = _is_crashing()


def _hush_daemon_threads() -> None:
    """Closing ends their waits with an error, which at exit is no news to anyone."""
    report = threading.excepthook

    def report_others(failure: threading.ExceptHookArgs) -> None:
        if not issubclass(failure.exc_type, ClosedError | PeerClosedError):
            report(failure)

    threading.excepthook = report_others


def _close_all() -> None:
    uncaught = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    if multiprocessing.parent_process() is not None:
        uncaught = is_failure(sys.exception())
        if open_endpoints or unused_ends:
            # Before Python 3.13 a child gets here while its other threads still run.
            threading._shutdown()  # type: ignore[attr-defined]
    clean = not (uncaught or _child_failed)
    _hush_daemon_threads()
    for hook in exit_hooks:
        hook()
    for unused in list(unused_ends):
        unused.close(clean)
    deadline = Deadline(EXIT_TIMEOUT)
    endpoints = list(open_endpoints)
    for endpoint in endpoints:
        if clean and endpoint.service is not None and not endpoint.closed:
            endpoint.service.let_finish(deadline)
    # All stop receiving first, so that two ends in this process do not wait for each other.
    for endpoint in [each for each in endpoints if each.stop_receiving() or each.is_parting]:
        try:
            if clean:
                endpoint.finish_closing(deadline.left())
        except TimeoutError as error:
            log.warning("at exit: %s", error)
    for endpoint in endpoints:
        endpoint.shut_down(clean and endpoint.idle)


def _close_when_child_exits(_: object = None) -> None:
    # A forked child leaves by os._exit, which skips atexit. A priority puts this before the
    # joining of its own children, which may be waiting for these connections to close.
    multiprocessing.util.Finalize(None, _close_all, exitpriority=0)


_close_when_child_exits()
multiprocessing.util.register_after_fork(_close_all, _close_when_child_exits)
atexit.register(_close_all)
with suppress(RuntimeError):  # the interpreter is exiting already
    threading._register_atexit(_note_outcome)  # type: ignore[attr-defined]
