"""A send or receive that is under way."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable

import cython
from cython import address, bint, cast, pointer
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.cpython.pythread import PyThread_get_thread_ident
from cython.cimports.libc.stdint import INT64_MAX, int64_t
from cython.cimports.pinwire._api.arguments import read_deadline, tag_to_int
from cython.cimports.pinwire._api.endpoint import Endpoint
from cython.cimports.pinwire._api.ops.operation import Operation
from cython.cimports.pinwire._api.ops.status import Status
from cython.cimports.pinwire._api.wait import Waitable
from cython.cimports.pinwire._linux.syscalls import futex_wait, futex_wake, now
from cython.cimports.pinwire._protocol import post, wire
from cython.cimports.pinwire._protocol.channel import path_of_eager
from cython.cimports.pinwire._protocol.match_queue import Selector
from cython.cimports.pinwire._protocol.op import (
    CANCELLED,
    NEEDS_DEVICE_MEMORY,
    NO_FILES,
    NO_MAPPING,
    NO_ROOM,
    PEER_CLOSED,
    PEER_LOST,
    VIA_STREAM,
    VIA_VIEW,
    is_finished,
    is_pending_receive,
)
from cython.cimports.pinwire._protocol.progress import reaper, wait
from cython.cimports.pinwire._protocol.progress.wait import MAX_SLEEP
from cython.cimports.pinwire._protocol.wire import space_has

from pinwire._util.deadline import seconds_in
from pinwire._util.interrupts import is_interrupt
from pinwire.errors import PinwireError


def start(operation: Operation) -> Request:
    request: Request = Request.__new__(Request)
    request.operation, request.endpoint = operation, operation.endpoint
    if operation.access is None:
        operation.watch_storages(operation.packed.holders, operation.packed.first)
    operation.post(False)
    if operation.is_send and not operation.op.held:
        request.make_result()  # so that the source is free at once
    request.endpoint.reap()
    return request


def start_detached(operation: Operation) -> Request:
    """Starts a send that needs nothing more of its caller, and returns a finished request."""
    request = start(operation)
    if request.has_result:
        return request
    endpoint, status = request.endpoint, operation.status(None)
    if endpoint.remote or status.nbytes <= endpoint.settings.eager_limit:
        status.raw_path = path_of_eager(endpoint, status.nbytes)
    else:
        status.raw_path = VIA_STREAM
    if operation.op.viewed > operation.op.nbytes:
        status.raw_path = VIA_VIEW
    return finished_with(endpoint, status, False)


def finished_with(endpoint: Endpoint, status: Status, filled: bint) -> Request:
    """Returns an already finished request, for a message that took the fast path."""
    request: Request = Request.__new__(Request)
    request.endpoint, request.outcome = endpoint, status
    request.has_result, request.filled = True, filled
    return request


@cython.no_gc_clear
@cython.cclass
class Request(Waitable):
    """An operation started by `isend`, `irecv`, `irecv_into`, `iread` or `iwrite`.

    The operation continues even if its request is dropped.
    """

    # A subclass in plain Python has no operation and no endpoint. It overrides `__init__`, the
    # public members, and `_ready` and `_source` as any Waitable does.

    def wait(self, timeout: object = None) -> object:
        """Returns or raises what the blocking call would. A timeout leaves the request running."""
        return self.wait_until(read_deadline(timeout), timeout)

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        if not self.finished():
            return False
        self.make_result()
        return self.has_result

    def cancel(self) -> bool:
        """Returns True if this withdrew the request. A receive's message goes back to the queue."""
        if self.has_result or self.result_maker == cast(cython.ulong, PyThread_get_thread_ident()):
            return False
        self.endpoint.check()
        withdrawn = self.operation.withdraw()
        self.make_result()
        return withdrawn

    @property
    def status(self) -> Status | None:
        """A `Status` once the request has succeeded, and until then None."""
        if self.done() and self.outcome is None and self.error is None:
            self.outcome = self.operation.status(self.value)
        return self.outcome

    def __await__(self) -> Generator:
        from pinwire._api.aio import reactor  # so that `import pinwire` need not load asyncio

        return reactor.result_of(self).__await__()

    def __init__(self) -> None:
        raise TypeError("requests come from isend, irecv and irecv_into")

    def wait_until(self, deadline: int64_t, timeout: object) -> object:
        if not self.has_result:
            if not self.finish_by(deadline):
                raise TimeoutError(
                    f"{self.endpoint.name}: a request did not end in {seconds_in(timeout)} s, "
                    f"{self.operation.circumstances()}"
                )
            self.make_result()
            if not self.has_result:
                raise PinwireError(
                    "a signal handler cannot wait for the request that it interrupts"
                )
        if self.error is not None:
            raise copy_of(self.error)
        return self.outcome if self.filled else self.value

    def finish_by(self, deadline: int64_t) -> bint:
        if self.has_result:
            return True
        self.endpoint.check()
        if self.operation.op.state == NEEDS_DEVICE_MEMORY:
            self.endpoint.allocate_device()
        return wait.wait(self.endpoint, address(self.operation.op), deadline)

    def finished(self) -> bint:
        if self.has_result:
            return True
        self.endpoint.check()
        op = address(self.operation.op)
        if not is_finished(op):
            post.make_progress(self.endpoint, op)
        if op.state == NEEDS_DEVICE_MEMORY:  # faster than waiting for an allocator thread to start
            self.endpoint.allocate_device()
        return is_finished(op)

    def is_ready(self, selector: pointer[Selector], certain: bint) -> bint:
        if self.has_result:
            return True
        if self.endpoint is None:
            return self._ready()
        op, endpoint = address(self.operation.op), self.endpoint
        endpoint.check()
        look: bint = is_finished(op) or certain or endpoint.shut or endpoint.link.poll()
        if not (look and self.finished()):
            return False
        if self.operation.has_target:
            self.make_result()  # this fills the rest of the target
        return True

    def watch_with(self, poller: object) -> cython.int:
        if self.endpoint is None:
            return Waitable.watch_with(self, poller)
        if self.has_result or not is_pending_receive(address(self.operation.op)):
            return poller.watch(self.endpoint)
        if not space_has(self.operation.op.space, wire.HANDLED):
            return poller.watch(self.endpoint)
        return poller.add(self.endpoint, self.endpoint.watch(True))

    def make_result(self) -> cython.int:
        """Makes the result, once. After an interrupt the next call makes it again."""
        thread: cython.ulong = PyThread_get_thread_ident()
        while self.result_maker and self.result_maker != thread:
            self.contended = 1
            with cython.nogil:
                futex_wait(address(self.contended), 1, MAX_SLEEP)
            PyErr_CheckSignals()
        # If set, a signal handler has interrupted its maker.
        if self.has_result or self.result_maker:
            return 0
        operation = self.operation
        self.result_maker = thread
        try:
            self.endpoint.reap()
            self.value = operation.result()
            if operation.has_target:
                self.filled, self.outcome = True, operation.status(self.value)
        except Exception as error:
            is_ours: bint = operation.op.error or operation.spoiled or operation.faulted
            if not (is_ours or isinstance(error, MemoryError)) or is_interrupt(error):
                raise
            if operation.op.error:  # the context would keep the caller's frames alive
                error.__context__ = None
            self.error = error
            operation.abandon()
        finally:
            self.result_maker = 0
            if self.contended:
                self.contended = 0
                futex_wake(address(self.contended))
        self.has_result = True
        operation.clear()
        return 0

    def _finished(self) -> bool:
        """Like `done`, but leaves the message where `_abandon` can still give it back."""
        return self.finished()

    def _abandon(self) -> None:
        if not self.has_result and not self.result_maker:
            self.endpoint.check()
            self.operation.abandon()
            self.operation.op.error = self.operation.op.error or CANCELLED
            self.make_result()

    def _finish_by(self, timeout: object) -> bool:
        return self.finish_by(read_deadline(timeout))

    def _grace(self) -> float:
        """The seconds that a timeout of 0 would now allow a blocking call."""
        return 0.0 if self.has_result else self.operation.grace() / 1e9

    def _time_out(self, timeout: object) -> None:
        """Withdraws the request and raises TimeoutError, unless it has finished."""
        if not self.has_result and self.operation.withdraw():
            raise self.operation.timed_out(timeout)

    def _when_finished(self, callback: Callable) -> None:
        """Adds a callback, which runs in whichever thread reaps the request once it finishes."""
        if self.operation is not None:
            self.operation.callbacks = [*(self.operation.callbacks or ()), callback]

    def _forget(self, callback: Callable) -> None:
        if self.operation is not None and self.operation.callbacks is not None:
            self.operation.callbacks = [
                one for one in self.operation.callbacks if one is not callback
            ]

    @property
    def _endpoint(self) -> Endpoint | None:
        return self.endpoint

    @property
    def _has_no_message(self) -> bool:
        """Whether it failed because a lack of memory or descriptors here stalls the connection."""
        return self.operation.op.error in (NO_ROOM, NO_MAPPING, NO_FILES)

    @property
    def _is_last(self) -> bool:
        """Whether it failed because no more messages can come."""
        error: cython.int = self.operation.op.error
        return error != 0 and (error in (PEER_CLOSED, PEER_LOST) or self.endpoint.closed)

    @property
    def _tag(self) -> int:
        return tag_to_int(self.operation.op.node.tag)

    def __dealloc__(self) -> None:
        operation = self.operation
        if operation is None:
            return
        if operation.op.held:
            operation.op.orphaned = True
            if is_finished(address(operation.op)) and not self.has_result:
                reaper.call()
            return
        if not self.has_result:
            operation.op.orphaned = True
            operation.retire()
        operation.recycle()


@cython.cfunc
def copy_of(error: object) -> object:
    """Copies a stored error. Raising the original would tie it to the request in a cycle."""
    kind = type(error)
    if kind.__module__ not in ("builtins", "pinwire.errors"):
        return error
    twin = kind(*error.args)
    twin.__dict__.update(error.__dict__)
    twin.__cause__ = error.__cause__
    return twin.with_traceback(error.__traceback__)


def wait_all(requests: Iterable, timeout: object = None) -> list:
    """Returns the requests' results, in order. After an exception the others carry on."""
    deadline = read_deadline(timeout)
    if isinstance(requests, Waitable):
        raise TypeError(f"wait_all takes a list of requests; got one {type(requests).__name__}")
    waited: list = list(requests)
    for request in waited:
        if not isinstance(request, Request):
            raise TypeError(f"wait_all takes requests; got {type(request).__name__}")
    index: cython.Py_ssize_t
    for index in range(len(waited)):
        waited[index] = result_by(cast(Request, waited[index]), deadline, timeout)
    return waited


@cython.cfunc
def result_by(request: Request, deadline: int64_t, timeout: object) -> object:
    if request.endpoint is not None:
        return request.wait_until(deadline, timeout)
    return request.wait(None if deadline == INT64_MAX else max(deadline - now(), 0) / 1e9)
