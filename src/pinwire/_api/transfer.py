# cython: binding=False, embedsignature.format=clinic
"""Persistent requests: a send or receive that is prepared once and started many times."""

from __future__ import annotations

from collections.abc import Iterable

import cython
from cython import address, bint, cast, pointer
from cython.cimports.cpython.weakref import PyWeakref_NewRef
from cython.cimports.libc.stdint import int64_t
from cython.cimports.pinwire._api import request
from cython.cimports.pinwire._api.arguments import read_deadline, read_tag, tag_to_int
from cython.cimports.pinwire._api.endpoint import Endpoint
from cython.cimports.pinwire._api.ops import fast_path, prepare_receive, prepare_send
from cython.cimports.pinwire._api.ops.operation import Operation, new_operation
from cython.cimports.pinwire._api.ops.prepare_device import DEFER
from cython.cimports.pinwire._api.ops.status import Status, new_status
from cython.cimports.pinwire._api.request import Request
from cython.cimports.pinwire._api.transfer import MAX_BATCH, MIN_SPINNING_BATCH
from cython.cimports.pinwire._codec import template
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._memory.array import tensors
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._protocol import post, wire
from cython.cimports.pinwire._protocol.channel import path_of_eager
from cython.cimports.pinwire._protocol.fast_path import Whole, await_frame, is_usable
from cython.cimports.pinwire._protocol.fast_path import send as send_wholes
from cython.cimports.pinwire._protocol.match_queue import Selector
from cython.cimports.pinwire._protocol.op import CLOSED_HERE


def for_send(connection: object, endpoint: Endpoint, obj: object, tag: object) -> Transfer:
    transfer = new_transfer(connection, endpoint)
    read_tag(address(transfer.selector.tag), tag, "tag")
    transfer.is_send, transfer.whole.tag = True, transfer.selector.tag
    transfer.template = template.for_message(obj, endpoint.may_pickle)
    return transfer


def for_receive(
    connection: object, endpoint: Endpoint, target: object, selector: pointer[Selector]
) -> Transfer:
    transfer = new_transfer(connection, endpoint)
    transfer.selector = selector[0]
    transfer.template = template.for_target(target, endpoint.may_pickle)
    return transfer


@cython.cfunc
def new_transfer(connection: object, endpoint: Endpoint) -> Transfer:
    if endpoint.closing:
        raise endpoint.failure(CLOSED_HERE)
    transfer: Transfer = Transfer.__new__(Transfer)
    transfer.connection, transfer.endpoint = connection, endpoint
    return transfer


@cython.final
@cython.cclass
class Transfer:
    """A send or receive from `send_init` or `recv_init`, which can be started many times.

    Each start moves the current contents of the arrays that it was made with.
    """

    def __init__(self) -> None:
        raise TypeError("transfers come from send_init and recv_init")

    def run(self, timeout: object = None) -> Status:
        """Starts the transfer and waits for it, as `send` or `recv_into` would."""
        deadline = read_deadline(timeout)
        self.claim()
        try:
            finished = self.try_fast_path(deadline != 0)
            if finished is not None:
                return finished.outcome
            return self.new_operation(deadline).run(deadline, timeout)
        finally:
            self.is_busy = False

    def start(self) -> Request:
        """Starts the transfer, as `isend` or `irecv_into` would. The result is a `Status`."""
        self.claim()
        try:
            return self.begin()
        finally:
            self.is_busy = False

    def __repr__(self) -> str:
        what = "a receive"
        if self.is_send:
            what = f"a send with tag {tag_to_int(self.selector.tag)}"
        return f"<pinwire.Transfer: {what}, on {self.endpoint.name}>"

    def claim(self) -> cython.int:
        """Checks that it can start, and sets `is_busy`, which the caller must clear."""
        endpoint, packed = self.endpoint, self.template.packed
        if endpoint.generation != fork.generation:
            endpoint.check()
        if endpoint.closing:
            raise endpoint.failure(CLOSED_HERE)
        if self.is_busy:
            raise still_running(endpoint)
        self.is_busy = True  # set first, since other threads may run during the checks
        try:
            if self.posted is not None:
                if not self.has_ended():
                    raise still_running(endpoint)
                self.posted = None
            self.template.refresh()
            if self.template.tensors is not None:
                tensors.mark_written(self.template.tensors)
        except BaseException:
            self.is_busy = False
            raise
        piece = cast(pointer[Piece], packed.pieces.data)
        self.is_small = (
            packed.holders is None
            and packed.to_stage is None
            and packed.host_copies is None
            and not (piece.ndim or piece.device)
            and 0 < packed.nbytes <= wire.MAX_WHOLE
            and packed.header.size + packed.nbytes <= wire.MAX_WHOLE
        )
        self.whole.header, self.whole.header_size = packed.header.data, packed.header.size
        self.whole.data, self.whole.nbytes = piece.base, packed.nbytes
        return 0

    def has_ended(self) -> bint:
        """Whether the latest operation of the general path has done with the arrays."""
        posted = self.posted()
        if posted is not None:
            return posted.done()
        if self.unreaped:
            operation: Operation = self.unreaped[0]
            post.make_progress(self.endpoint, address(operation.op))
            self.endpoint.reap()
        return not self.unreaped

    def may_batch(self) -> bint:
        if not (self.is_send and self.is_small):
            return False
        return fast_path.path_for(self.endpoint, address(self.whole)) >= 0

    def try_fast_path(self, may_spin: bint) -> Request:
        """Returns a finished request, or None if nothing was moved."""
        if not self.is_small:
            return None
        endpoint, whole = self.endpoint, address(self.whole)
        if self.is_send:
            path = fast_path.path_for(endpoint, whole)
            return self.conclude(path) if path >= 0 and send_wholes(endpoint, whole, 1) else None
        path = fast_path.fill_whole(endpoint, whole, address(self.selector), may_spin)
        return self.conclude(path) if path >= 0 else None

    def conclude(self, path: cython.int) -> Request:
        tag = self.whole.tag
        if self.finished is not None:
            last = self.finished.outcome.raw_tag
            if last.low == tag.low and last.high == tag.high:
                return self.finished
        value = None if self.is_send else self.template.root
        status = new_status(tag, path, self.whole.nbytes, value)
        self.finished = request.finished_with(self.endpoint, status, True)
        return self.finished

    def begin(self) -> Request:
        finished = self.try_fast_path(False)
        if finished is not None:
            return finished
        operation = self.new_operation(DEFER)
        posted = request.start(operation)
        # The reference is weak, since only a dropped request fills its target without a wait.
        self.posted, self.unreaped = PyWeakref_NewRef(posted, None), [operation]
        callbacks = [self.unreaped.clear]  # made first, as allocating can let another thread reap
        if operation.op.held:
            operation.callbacks = callbacks
        else:
            self.unreaped = None
        return posted

    def new_operation(self, deadline: int64_t) -> Operation:
        operation = new_operation(self.endpoint, wire.USER)
        self.template.copy_to(operation.packed)
        if self.is_send:
            operation.op.node.tag = self.selector.tag
            operation.has_target = True  # so that its result is a Status, as a window's write has
            prepare_send.use_packed(operation)
            prepare_send.share(operation, True, deadline)
        else:
            prepare_receive.set_selector(operation, address(self.selector), None)
            prepare_receive.use_packed(operation, self.template.root, False, deadline)
        return operation


@cython.cfunc
def still_running(endpoint: Endpoint) -> object:
    return ValueError(
        f"{endpoint.name}: this Transfer is still running; wait for its request before you start "
        "it again"
    )


def start_all(transfers: Iterable) -> list:
    """Starts the transfers in order, and returns their requests. If one is refused, none starts."""
    if isinstance(transfers, Transfer):
        raise TypeError("start_all takes a list of transfers; got one Transfer")
    listed: list = list(transfers)
    claimed: cython.Py_ssize_t = 0
    try:
        for transfer in listed:
            if type(transfer) is not Transfer:
                raise TypeError(f"start_all takes transfers; got {type(transfer).__name__}")
            if cast(Transfer, transfer).is_busy and transfer in listed[:claimed]:
                raise ValueError("start_all was given the same Transfer twice")
            cast(Transfer, transfer).claim()
            claimed += 1
        return begin_all(listed)
    finally:
        for index in range(claimed):
            cast(Transfer, listed[index]).is_busy = False


@cython.cfunc
def begin_all(transfers: list) -> list:
    requests: list = [None] * len(transfers)
    started: cython.Py_ssize_t = 0
    may_spin: bint = len(transfers) >= MIN_SPINNING_BATCH
    while started < len(transfers):
        transfer = cast(Transfer, transfers[started])
        sent = send_batch(transfers, started, requests) if transfer.is_send else 0
        if sent:
            started += sent
            continue
        begun = None
        if may_spin and transfer.is_small and not transfer.is_send:
            # The fast path takes only a message that is here, and none once a receive has been
            # posted. Posting many receives costs more than one spin in vain.
            begun, endpoint = transfer.try_fast_path(False), transfer.endpoint
            may_spin = begun is not None or (is_usable(endpoint) and await_frame(endpoint))
        requests[started] = transfer.begin() if begun is None else begun
        started += 1
    return requests


@cython.cfunc
@cython.exceptval(-1, check=False)
def send_batch(transfers: list, first: cython.Py_ssize_t, requests: list) -> cython.int:
    """Sends the next few, if they are small sends of one connection. Returns how many went.

    They share one turn of the lock, and one flush.
    """
    wholes = cython.declare(Whole[MAX_BATCH])
    transfer = cast(Transfer, transfers[first])
    endpoint = transfer.endpoint
    count: cython.int = 0
    while count < MAX_BATCH and first + count < len(transfers):
        transfer = cast(Transfer, transfers[first + count])
        if transfer.endpoint is not endpoint or not transfer.may_batch():
            break
        wholes[count] = transfer.whole
        count += 1
    if count:
        count = send_wholes(endpoint, wholes, count)
    for index in range(count):
        transfer = cast(Transfer, transfers[first + index])
        requests[first + index] = transfer.conclude(path_of_eager(endpoint, transfer.whole.nbytes))
    return count
