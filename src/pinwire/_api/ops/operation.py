"""One send or receive, from its posting to its result."""

from __future__ import annotations

import cython
from cython import NULL, address, bint, cast, p_void, pointer, sizeof
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.cpython.ref import Py_INCREF
from cython.cimports.libc.stdint import int64_t
from cython.cimports.pinwire._api.endpoint import Endpoint, Held, has_logged
from cython.cimports.pinwire._api.ops import describe, error_map, prepare_device
from cython.cimports.pinwire._api.ops.operation import MAX_SPARE, TIMEOUT
from cython.cimports.pinwire._api.ops.status import Status, new_status
from cython.cimports.pinwire._codec import (
    device_alloc,
    in_flight,
    mismatch,
    pack,
    scatter_plan,
    staging,
    unpack,
)
from cython.cimports.pinwire._codec.packed import Packed, Staged
from cython.cimports.pinwire._codec.scatter_plan import ScatterPlan
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._memory import storages
from cython.cimports.pinwire._protocol import post, wire
from cython.cimports.pinwire._protocol.channel import free_data, free_envelope
from cython.cimports.pinwire._protocol.op import (
    CLOSED_HERE,
    CTS_RECEIVED,
    DEFERRED,
    DEVICE_FAILED,
    MALFORMED,
    MISMATCH,
    MOVED,
    PEER_CLOSED,
    PEER_LOST,
    POSTED,
    RTS_SENT,
    VIA_BOUNCE,
    Envelope,
    has_message,
    is_finished,
    reset,
)
from cython.cimports.pinwire._protocol.progress import wait
from cython.cimports.pinwire._util.buffer import MAX_RETAINED, free_buffer
from cython.cimports.posix.unistd import usleep

from pinwire import errors
from pinwire._codec.unpack import MalformedError
from pinwire._codec.values import objects
from pinwire._codec.values.attachments import DescriptorLimitError
from pinwire._log import log
from pinwire._util.deadline import seconds_in
from pinwire._util.interrupts import is_interrupt, reraise_interrupt

# Operations are reused with their small buffers, so that a steady loop allocates nothing.
spare = cython.declare(list, [None] * MAX_SPARE)  # fixed in size, so it never reallocates
spare_count = cython.declare(cython.int, 0)


@cython.final
@cython.cclass
class Claim:
    """A message that a probe has taken out of matching."""


@cython.cclass
class Access:
    def let_go(self) -> cython.void:
        pass


def new_operation(endpoint: Endpoint, space: cython.int) -> Operation:
    global spare_count
    endpoint.check()
    if endpoint.closing:
        raise endpoint.failure(CLOSED_HERE)
    operation: Operation
    if spare_count:
        spare_count -= 1
        operation, spare[spare_count] = spare[spare_count], None
    else:
        operation = Operation.__new__(Operation)
        operation.packed, operation.plan = Packed.__new__(Packed), ScatterPlan.__new__(ScatterPlan)
        operation.kept = []
        operation.op.owner, operation.entry.op = cast(p_void, operation), address(operation.op)
    operation.op.recv.place, operation.op.recv.context = (
        scatter_plan.place,
        cast(p_void, operation.plan),
    )
    operation.endpoint = endpoint
    reset(address(operation.op), space)
    return operation


@cython.final
@cython.no_gc_clear  # a request in a garbage cycle still recycles its operation
@cython.cclass
class Operation(Held):
    def watch_storages(self, holders: list, bare: object) -> cython.int:
        """Watches for PyTorch moving a tensor's memory, since user code runs during a request."""
        storages.watch(holders, bare, address(self.storages))
        if self.storages.size:
            self.op.storages = address(self.storages)
        return 0

    def post(self, attended: bint) -> cython.void:
        if self.is_send:
            post.post_send(self.endpoint, address(self.op), attended)
        else:
            claimed: pointer[Envelope] = NULL
            if self.claim is not None:
                claimed, self.claim.busy = self.claim.envelope, True
            post.post_receive(self.endpoint, address(self.op), claimed, attended)
        if self.op.held:
            Py_INCREF(self)  # until the endpoint reaps it
        if not is_finished(address(self.op)):
            entry = address(self.entry)
            entry.channel, entry.count = cast(p_void, self.endpoint), self.packed.count
            entry.pieces = staging.arrays_of(self.packed) if entry.count else NULL
            in_flight.add(
                entry, address(in_flight.sends) if self.is_send else address(in_flight.receives)
            )
        if self.access is not None and self.access.request is not None:
            asking = self.access.request
            asking.post(False)
            # A peer that is closing refuses the request, and may stay for a long time yet.
            if not asking.op.held and asking.op.error:  # noqa: SIM102
                if post.withdraw(self.endpoint, address(self.op)):
                    self.op.error = asking.op.error

    def run(self, deadline: int64_t, timeout: object) -> object:
        """Runs a whole blocking call: posts the operation, waits, and returns its result."""
        try:
            if deadline == 0 and self.is_send and self.access is None:  # noqa: SIM102
                if post.has_no_room(self.endpoint, address(self.op)):
                    raise TimeoutError(
                        f"{self.endpoint.name}: the peer's queue is full, {self.circumstances()}"
                    )
            self.post(True)
            try:
                finished = is_finished(address(self.op))
                finished = finished or wait.wait(self.endpoint, address(self.op), deadline)
                if not finished and not (deadline == 0 and self.wait_briefly()) and self.withdraw():
                    raise self.timed_out(timeout)
                self.endpoint.reap()
                value = self.result()
                if self.is_send and not self.has_target:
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
        """For a timeout of 0, lets a transfer finish if the peer is ready for it now."""
        op, start = address(self.op), now()
        allowed: int64_t = self.grace()
        while not is_finished(op) and now() < start + allowed:
            wait.wait(self.endpoint, op, now() + 200_000)
            allowed = max(allowed, self.grace())
        return is_finished(op)

    def grace(self) -> int64_t:
        """Returns the total ns that a timeout of 0 allows, given the operation's state."""
        op = address(self.op)
        one_sided: bint = self.access is not None
        if op.state == DEFERRED:  # allow a moment for a device stream that is about to finish
            return 2_000_000
        if op.state == (POSTED if one_sided and not self.is_send else RTS_SENT):
            # A peer that had to be woken takes longer to answer than one that spins.
            return 20_000_000 if self.endpoint.woke_peer or one_sided else 200_000
        if op.state == CTS_RECEIVED or has_message(op):
            return 100_000_000 + 5 * min(op.nbytes, 1 << 40)
        return 0

    def withdraw(self) -> bint:
        withdrawn: bint
        access = self.access  # another thread that waits for this request may clear the field
        if has_message(address(self.op)) or self.op.on_device:
            with cython.nogil:
                withdrawn = post.withdraw(self.endpoint, address(self.op))
        else:
            withdrawn = post.withdraw(self.endpoint, address(self.op))
        if withdrawn and access is not None:
            if access.request is not None:  # otherwise a close would wait for it
                post.withdraw(self.endpoint, address(access.request.op))
            if access.fence is not None:
                access.fence()
        return withdrawn

    def abandon(self) -> cython.int:
        """Gives up on the result. A message that was already received returns to the queue."""
        if not is_finished(address(self.op)):
            self.withdraw()
        self.endpoint.reap()
        if self.op.recv.envelope != NULL and not (self.op.error or self.spoiled or self.access):
            with cython.nogil:
                post.give_back(self.endpoint, address(self.op))
        return 0

    def result(self) -> object:
        """Returns the finished operation's value, or raises its exception."""
        endpoint = self.endpoint
        if self.op.error:
            raise self.failure()
        if not has_logged(endpoint, self.op.path):
            endpoint.report(self.op.path)
        if self.access is not None:
            self.op.node.tag.low = 0
        if self.is_send or self.access is not None:
            return None
        self.copy_rest()
        if self.plan.fits and not self.plan.message.is_structure and self.packed.root is not None:
            return self.target
        try:
            value = unpack.unpack(self.plan, self.packed, endpoint.may_pickle, self.kept)
        except MalformedError:
            self.spoiled = True
            post.reject(endpoint, b"a structure that makes no sense")
            raise endpoint.failure(MALFORMED) from None
        except DescriptorLimitError:
            self.faulted = True
            raise
        except Exception as error:
            reraise_interrupt(error)
            # Another try would fail in the same way, and block the messages behind this one.
            self.spoiled = not isinstance(error, MemoryError)
            if not (self.has_target and isinstance(error, errors.UnavailableError)):
                raise
            if self.plan.fits:
                raise
            value = error.value
        if self.has_target and not self.plan.fits:
            error = mismatch.error_for(self.plan, self.target, value, True)
            self.spoiled = True
            raise error
        if self.packed.has_objects and self.plan.message.count > self.packed.count:
            try:
                objects.warn_of_unfilled(self.target, value)
            except Warning:  # a warnings filter has made it an error
                self.spoiled = True
                raise
        return value

    def copy_rest(self) -> cython.int:
        is_direct: bint = not (self.op.bounced or self.op.viewed or self.plan.message.is_structure)
        if is_direct and self.packed.to_stage is None and self.packed.host_copies is None:
            return 0
        if storages.have_moved(self.op.storages):  # the owner's code has run since it finished
            self.op.error = MOVED
            raise self.failure()
        if self.op.bounced:
            try:
                device_alloc.finish(self.plan, self.endpoint.settings.gdrcopy)
                if self.op.path == VIA_BOUNCE and self.plan.direct:
                    prepare_device.prepare_downloads(self.endpoint, self.plan)
            except Exception as error:
                self.faulted = not is_interrupt(error)
                raise
        elif self.plan.fits and (self.plan.message.is_structure or self.op.viewed):
            with cython.nogil:
                self.plan.copy_rest(None)
        if self.packed.to_stage is not None and self.plan.fits:
            self.fill_staged()
        if self.packed.host_copies is not None and self.plan.fits:
            self.fill_from_host()
        return 0

    def fill_from_host(self) -> cython.int:
        sent, targets = self.plan.message.leaves, self.plan.target.leaves
        sizes = [sent[targets[number].partner].nbytes for number in range(self.plan.target.count)]
        try:
            self.packed.host_copies.fill(sizes)
        except Exception as error:
            self.faulted = not is_interrupt(error)
            raise
        return 0

    def fill_staged(self) -> cython.int:
        staged = cast(pointer[Staged], self.packed.staged.data)
        end: int64_t = now() + TIMEOUT
        for index in range(self.packed.staged.size // sizeof(Staged)):
            while True:
                send = in_flight.find_overlap(
                    address(staged[index].array), address(in_flight.sends)
                )
                if send == NULL:
                    break
                if now() > end and send.state != CTS_RECEIVED:
                    self.faulted = True
                    raise ValueError(
                        f"{self.endpoint.name}: the target overlaps the source of a send that has "
                        "not finished. The message stays queued: wait for that send first"
                    )
                with cython.nogil:
                    usleep(20)
                PyErr_CheckSignals()
        lost = staging.finish(self.packed, self.plan)
        if lost:
            key = self.plan.target.leaves[lost - 1].entry.key_hash.low
            name = pack.paths_by_hash(self.target, "target").get(key, "an array of the target")
            self.faulted = True
            raise ValueError(
                f"{self.endpoint.name}: {name} overlaps itself or another array of the target, and "
                "the message has different values for the memory that they share. The target has "
                "been written to, and the message stays queued"
            )
        return 0

    def failure(self) -> object:
        if self.op.error == MISMATCH and not self.is_send:
            return mismatch.error_for(self.plan, self.target, None, False)
        if self.op.error == DEVICE_FAILED and self.plan.error is not None:
            return self.plan.error
        error = error_map.explain(self.endpoint, address(self.op))
        if self.op.error in (PEER_LOST, PEER_CLOSED, MOVED):
            error.args = (f"{error}, {self.circumstances()}",)
        elif self.op.error != MISMATCH and self.packed.is_target and self.packed.holders:
            error.add_note(f"This came {self.circumstances()}.")
        return error

    def timed_out(self, timeout: object) -> object:
        action = "the message was not taken" if self.is_send else "no message came"
        if self.access is not None:
            action = "the window's owner did not finish"
        text = f"{action} within {seconds_in(timeout)} s, {self.circumstances()}"
        return TimeoutError(f"{self.endpoint.name}: {text}")

    def circumstances(self) -> str:
        text = f"while {describe.activity(address(self.op), self.is_send)}"
        if self.is_send or self.op.space != wire.USER:
            return text
        if not self.endpoint.error:
            text += f"; {describe.queued_tags(self.endpoint)}"
        if self.has_target:
            touched: bint = self.plan.touched
            text += "; the target may be partly filled" if touched else "; the target is untouched"
        return text

    def status(self, value: object) -> Status:
        return new_status(self.op.node.tag, self.op.path, self.op.nbytes + self.op.viewed, value)

    def retire(self) -> cython.int:
        """Ends an operation in which no thread was waiting.

        Only a receive keeps its arrays, because its result still needs them.
        """
        if self.is_send or self.access is not None:
            self.let_go()
        # From here on its request may recycle it, unless that request has gone.
        self.op.held, callbacks, self.callbacks = False, self.callbacks, None
        if self.op.orphaned and self.plan.fits and not self.op.error:
            try:
                self.copy_rest()
            except Exception as error:
                reraise_interrupt(error)
                log.warning("a dropped request could not fill its target: %s", error)
        for callback in callbacks or ():
            callback()
        return 0

    def let_go(self) -> cython.void:
        if self.entry.side != NULL or self.entry.spans != NULL:
            in_flight.remove(address(self.entry))
        self.op.storages, self.storages.size, self.mrs = NULL, 0, None
        if self.packed.attachments is not None:
            is_written: bint = self.op.send.descriptors_written != 0
            for attachment in self.packed.attachments:
                attachment.is_sent = is_written and not self.op.error
        self.packed.clear()
        if self.kept:
            self.kept = []
        if self.access is not None:
            self.access.let_go()

    def clear(self) -> cython.void:
        """Lets go of the caller's memory. The operation has finished, or was never posted."""
        envelope = self.op.recv.envelope
        if self.claim is not None:
            self.claim.busy = False
            if envelope != NULL:
                self.claim.envelope = NULL
            self.claim = None
        if envelope != NULL:
            self.op.recv.envelope = NULL
            if self.op.recv.spare == NULL and envelope.capacity <= MAX_RETAINED:
                free_data(envelope)
                self.op.recv.spare = envelope
            else:
                free_envelope(envelope)
        if not self.is_send:
            self.plan.clear()
            self.plan.made = self.plan.events = self.plan.error = None
        self.let_go()
        self.has_target, self.target, self.spoiled = False, None, False
        self.access, self.faulted = None, False

    def recycle(self) -> cython.void:
        global spare_count
        self.clear()
        self.endpoint = self.callbacks = None
        if spare_count < MAX_SPARE:
            spare[spare_count] = self
            spare_count += 1

    def __dealloc__(self) -> None:
        in_flight.remove(address(self.entry))
        free_buffer(address(self.storages))
        free_envelope(self.op.recv.envelope)
        free_envelope(self.op.recv.spare)
