"""One send or receive, from its arguments to its result."""

from __future__ import annotations

import errno

import cython
from cython import NULL, address, bint, cast, p_void, pointer, sizeof
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.cpython.ref import Py_INCREF
from cython.cimports.libc.stdint import int64_t
from cython.cimports.pinwire._api.arguments import (
    read_tag,
    tag_to_int,
)
from cython.cimports.pinwire._api.endpoint import Endpoint, Held
from cython.cimports.pinwire._api.operation import MOST_SPARE
from cython.cimports.pinwire._codec import landing, mismatch, packing, sharing, unpacking
from cython.cimports.pinwire._codec.landing import Landing
from cython.cimports.pinwire._codec.parcel import Parcel
from cython.cimports.pinwire._linux.calls import now
from cython.cimports.pinwire._memory import arenas, layout
from cython.cimports.pinwire._memory.buffers import MOST_RETAINED
from cython.cimports.pinwire._memory.layout import Piece
from cython.cimports.pinwire._protocol import posting, state, waiting
from cython.cimports.pinwire._protocol.state import Envelope
from cython.cimports.pinwire._protocol.tags import Selector

from pinwire import errors
from pinwire._api import reports
from pinwire._codec.unpacking import MalformedError
from pinwire._linux.limits import explain_descriptors

# Operations are used again with their small buffers, so that a steady loop allocates nothing.
spare = cython.declare(list, [])


@cython.final
@cython.freelist(128)
@cython.cclass
class Status:
    """What was transferred: `tag`, `nbytes`, `path` and, for a receive, `value`."""

    @property
    def tag(self) -> int:
        return tag_to_int(self.raw_tag)

    @property
    def path(self) -> str:
        return reports.PATHS[self.raw_path]

    def __repr__(self) -> str:
        return f"Status(tag={self.tag}, nbytes={self.nbytes}, path={self.path!r})"


@cython.final
@cython.cclass
class Claim:
    """A message that a probe has taken out of matching."""


def new_operation(endpoint: Endpoint, space: cython.int) -> Operation:
    endpoint.check()
    if endpoint.closing:
        raise endpoint.failure(state.CLOSED_HERE)
    operation: Operation
    if spare:
        operation = spare.pop()
    else:
        operation = Operation.__new__(Operation)
        operation.parcel, operation.landing = Parcel.__new__(Parcel), Landing.__new__(Landing)
        operation.kept = []
        operation.op.owner = cast(p_void, operation)
        operation.op.place, operation.op.context = landing.place, cast(p_void, operation.landing)
    operation.endpoint, operation.op.space = endpoint, space
    operation.op.fallback, operation.op.fills = 0, False
    return operation


@cython.final
@cython.no_gc_clear  # a request in a garbage cycle still recycles its operation
@cython.cclass
class Operation(Held):
    def prepare_send(self, obj: object, tag: object, sync: bint, name: str | None) -> cython.int:
        op = address(self.op)
        self.is_send = True
        read_tag(address(op.node.tag), tag, "tag")
        packing.pack(self.parcel, obj, self.endpoint.may_pickle, name)
        op.sync, op.is_offer, op.written = sync, False, 0
        op.meta, op.meta_size = self.parcel.meta.data, self.parcel.meta.size
        op.nbytes = self.parcel.nbytes
        op.viewed = op.lent_count = op.lent_written = 0
        layout.start(address(op.cursor), cast(pointer[Piece], self.parcel.pieces.data))
        return 0

    def share(self, copy: bint) -> cython.int:
        """Leaves the shared arrays of a prepared send where they are, for the peer to map."""
        op, parcel = address(self.op), self.parcel
        if not arenas.count or not self.endpoint.link.is_local:
            return 0
        if not copy:
            sharing.take_views(parcel)
            op.nbytes, op.viewed = parcel.nbytes, parcel.viewed
        if op.viewed:
            op.lent = cast(pointer[Piece], parcel.lent.data)
            op.lent_count = parcel.lent.size // sizeof(Piece)
        elif op.nbytes > self.endpoint.eager_limit and sharing.make_mappable(parcel):
            op.lent, op.lent_count = op.cursor.first, parcel.pieces.size // sizeof(Piece)
        return 0

    def prepare_receive(self, selector: pointer[Selector]) -> cython.void:
        self.is_send = False
        self.landing.most_allocated = self.endpoint.max_message_bytes
        self.op.selector = selector[0]

    def aim(self, target: object, partial: bint) -> cython.int:
        packing.aim(self.parcel, target, self.endpoint.may_pickle)
        self.has_target, self.target, self.op.fills = True, target, True
        return self.landing.aim_at(self.parcel, partial)

    def post(self, attended: bint) -> cython.void:
        if self.is_send:
            posting.post_send(self.endpoint, address(self.op), attended)
        else:
            claimed: pointer[Envelope] = NULL
            if self.claim is not None:
                claimed, self.claim.busy = self.claim.envelope, True
            posting.post_receive(self.endpoint, address(self.op), claimed, attended)
        if self.op.held:
            Py_INCREF(self)  # until the endpoint reaps it

    def run(self, deadline: int64_t, timeout: object) -> object:
        """A whole blocking call."""
        try:
            self.post(True)
            try:
                finished = state.is_finished(address(self.op))
                finished = finished or waiting.wait(self.endpoint, address(self.op), deadline)
                if not finished and not (deadline == 0 and self.wait_briefly()) and self.withdraw():
                    action = "the message was not taken" if self.is_send else "no message came"
                    raise TimeoutError(f"{self.endpoint.name}: {action} within {timeout} s")
                self.endpoint.reap()
                value = self.result()
                if self.is_send:
                    return None
                # A signal that is still pending would raise in the caller, and drop the result.
                PyErr_CheckSignals()
            except BaseException:
                self.abandon()
                raise
            return self.status(value) if self.has_target else value
        finally:
            self.recycle()

    def wait_briefly(self) -> bint:
        """A timeout of 0 still lets a transfer finish if the other side is there for it now."""
        op = address(self.op)
        if op.state == state.OFFERED:
            # Someone who had to be woken takes longer to answer than someone who spins.
            end = now() + (20_000_000 if self.endpoint.woke_peer else 200_000)
            while op.state == state.OFFERED and now() < end:
                waiting.wait(self.endpoint, op, now() + 200_000)
        if op.state == state.ANSWERED or op.state >= state.LANDING:
            allowance: int64_t = 100_000_000 + 5 * min(op.nbytes, 1 << 40)
            return waiting.wait(self.endpoint, op, now() + allowance)
        return state.is_finished(op)

    def withdraw(self) -> bint:
        withdrawn: bint
        if self.op.state == state.MATCHED or self.op.state == state.LANDING:
            with cython.nogil:
                withdrawn = posting.withdraw(self.endpoint, address(self.op))
            return withdrawn
        return posting.withdraw(self.endpoint, address(self.op))

    def abandon(self) -> cython.int:
        """Nobody will take the result. A message that was already received goes back."""
        if not state.is_finished(address(self.op)):
            self.withdraw()
        self.endpoint.reap()
        if self.op.envelope != NULL and not self.op.error and not self.spoiled:
            with cython.nogil:
                posting.give_back(self.endpoint, address(self.op))
        return 0

    def result(self) -> object:
        """The finished operation's value, or its exception."""
        endpoint = self.endpoint
        if self.op.error:
            raise self.failure()
        if not endpoint.has_logged(self.op.path):
            endpoint.report(self.op.path)
        if self.is_send:
            return None
        if self.landing.fits:
            if self.landing.message.is_structure or self.op.viewed:
                with cython.nogil:
                    self.landing.copy_rest()
            if not self.landing.message.is_structure and self.parcel.root is not None:
                return self.target
        try:
            value = unpacking.unpack(self.landing, self.parcel, endpoint.may_pickle, self.kept)
        except MalformedError:
            self.spoiled = True
            posting.reject(endpoint, b"a structure that makes no sense")
            raise endpoint.failure(state.MALFORMED) from None
        except Exception as error:
            # Another try would fail in the same way, and block the messages behind this one.
            self.spoiled = not isinstance(error, MemoryError)
            if not (self.has_target and isinstance(error, errors.UnavailableError)):
                raise
            if self.landing.fits:
                raise
            value = error.value
        if self.has_target and not self.landing.fits:
            error = self.mismatch(value, True)
            self.spoiled = True
            raise error
        return value

    def mismatch(self, value: object, kept: bint) -> object:
        text = mismatch.explain(self.landing, self.target, value)
        if kept:
            text += ". The target is untouched, and this error's value is the message"
        else:
            text += ". The message is above max_queued_bytes, so it was refused and not kept"
        error = errors.MismatchError(f"the message does not fit the target: {text}")
        error.value = value
        return error

    def failure(self) -> object:
        error, name, nbytes = self.op.error, self.endpoint.name, self.op.nbytes
        stays = "It stays queued: use recv_into, or probe(claim=True).discard()"
        if error == state.CANCELLED:
            return errors.CancelledError("the request was cancelled")
        if error == state.SENDER_WITHDREW:
            return errors.CancelledError(f"{name}: the sender withdrew the claimed message")
        if error == state.MISMATCH and not self.is_send:
            return self.mismatch(None, False)
        if error == state.MISMATCH:
            return errors.MismatchError(
                f"{name}: the message ({nbytes} bytes) did not fit the receiver's target and is "
                "above its max_queued_bytes, so it was not delivered"
            )
        if error == state.PATH_REFUSED:
            reason = reports.FALLBACKS[self.op.fallback] or "CMA cannot be used"
            return errors.UnavailableError(
                f"{name}: {reason}, and strict forbids streaming; the message was not delivered"
            )
        if error == state.TOO_LARGE:
            limit = self.endpoint.max_message_bytes
            return errors.LimitError(
                f"{name}: a message of {nbytes} bytes is above max_message_bytes ({limit}). {stays}"
            )
        if error == state.NO_MEMORY and self.endpoint.trouble != state.NO_MEMORY:
            return MemoryError(f"{name}: cannot allocate {nbytes} bytes for a message. {stays}")
        if error == state.NO_ROOM:
            size = self.endpoint.unplaced
            return MemoryError(f"{name}: cannot allocate {size} bytes to queue the next message")
        if error == state.NO_MAPPING:
            return MemoryError(f"{name}: cannot map the shared memory of the next message")
        if error == state.NO_FILES:
            with explain_descriptors(f"{name}: the next message's shared memory", 1):
                raise OSError(errno.EMFILE, "")
        return self.endpoint.failure(error)

    def status(self, value: object) -> Status:
        status: Status = Status.__new__(Status)
        status.raw_tag, status.raw_path = self.op.node.tag, self.op.path
        status.nbytes, status.value = self.op.nbytes + self.op.viewed, value
        return status

    def retire(self) -> cython.int:
        if self.orphaned and self.landing.fits and not self.op.error:
            with cython.nogil:
                self.landing.copy_rest()
        callback, self.callback = self.callback, None
        if callback is not None:
            callback()
        return 0

    def clear(self) -> cython.void:
        """Lets go of the caller's memory. The operation has finished, or was never posted."""
        envelope = self.op.envelope
        if self.claim is not None:
            self.claim.busy = False
            if envelope != NULL:
                self.claim.envelope = NULL
            self.claim = None
        if envelope != NULL:
            self.op.envelope = NULL
            if self.op.spare == NULL and envelope.capacity <= MOST_RETAINED:
                state.free_data(envelope)
                self.op.spare = envelope
            else:
                state.free_envelope(envelope)
        if not self.is_send:
            self.landing.clear()
        if self.kept:
            self.kept = []
        self.has_target, self.target, self.spoiled = False, None, False
        self.parcel.clear()

    def recycle(self) -> cython.void:
        self.clear()
        self.endpoint = self.callback = None
        if len(spare) < MOST_SPARE:
            spare.append(self)

    def __dealloc__(self) -> None:
        state.free_envelope(self.op.envelope)
        state.free_envelope(self.op.spare)
