"""The `Message` that a probe returns."""

from __future__ import annotations

import cython
from cython import NULL, address, bint, pointer
from cython.cimports.libc.stdint import int64_t
from cython.cimports.pinwire._api import request
from cython.cimports.pinwire._api.arguments import read_deadline, tag_to_int
from cython.cimports.pinwire._api.endpoint import Endpoint
from cython.cimports.pinwire._api.ops import prepare_receive
from cython.cimports.pinwire._api.ops.operation import Claim, Operation, new_operation
from cython.cimports.pinwire._api.ops.prepare_device import DEFER
from cython.cimports.pinwire._api.ops.status import Status
from cython.cimports.pinwire._api.request import Request
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._protocol import post, wire
from cython.cimports.pinwire._protocol.match_queue import Selector, Tag
from cython.cimports.pinwire._protocol.op import Envelope


def probe(
    endpoint: Endpoint, connection: object, selector: pointer[Selector], claim: bint
) -> Message:
    """Returns None if no message matches yet."""
    seen = cython.declare(Envelope)
    endpoint.is_awaited = True
    message: Message = Message.__new__(Message)
    claimed: pointer[pointer[Envelope]] = NULL
    if claim:
        message.endpoint, message.connection, message.claim = endpoint, connection, Claim()
        claimed = address(message.claim.envelope)
    error = post.probe(endpoint, wire.USER, selector, address(seen), claimed)
    if error > 0:
        raise endpoint.failure(error)
    if error:
        return None
    message.raw_tag, message.nbytes = seen.node.tag, seen.nbytes + seen.viewed
    return message


@cython.final
@cython.no_gc_clear
@cython.cclass
class Message:
    """A message that has arrived. A claimed one that is dropped goes back to the queue."""

    def __init__(self) -> None:
        raise TypeError("messages come from probe")

    @property
    def tag(self) -> int:
        """The message's tag."""
        return tag_to_int(self.raw_tag)

    def recv(self, *, device: object = None, timeout: object = None) -> object:
        """Receives this claimed message."""
        deadline = read_deadline(timeout)
        return self.receiving(device).run(deadline, timeout)

    def recv_into(self, target: object, *, partial: bint = False, timeout: object = None) -> Status:
        """Receives this claimed message into `target`."""
        deadline = read_deadline(timeout)
        return self.filling(target, partial, deadline).run(deadline, timeout)

    def discard(self) -> None:
        """Discards this claimed message. The peer's send still succeeds."""
        self.check()
        envelope, self.claim.envelope = self.claim.envelope, NULL
        post.unclaim(self.endpoint, envelope, True)

    def _irecv(self, device: object) -> Request:
        return request.start(self.receiving(device))

    def _irecv_into(self, target: object, partial: bint) -> Request:
        return request.start(self.filling(target, partial, DEFER))

    def check(self) -> cython.int:
        if self.claim is None:
            raise ValueError(
                "this message is not claimed: use probe(claim=True), or recv by its tag"
            )
        self.endpoint.check()
        if self.claim.envelope == NULL or self.claim.busy:
            raise ValueError("this message has already been received or discarded")
        return 0

    def receiving(self, device: object) -> Operation:
        self.check()
        operation = new_operation(self.endpoint, wire.USER)
        anything = Selector(Tag(0, 0), Tag(0, 0))
        prepare_receive.set_selector(operation, address(anything), device)
        self.check()  # another thread may have taken it while a back end loaded
        operation.claim = self.claim
        return operation

    def filling(self, target: object, partial: bint, deadline: int64_t) -> Operation:
        operation = self.receiving(None)
        prepare_receive.set_target(operation, target, partial, deadline)
        self.check()  # another thread may have taken it while the target was prepared
        return operation

    def __repr__(self) -> str:
        return f"Message(tag={self.tag}, nbytes={self.nbytes})"

    def __dealloc__(self) -> None:
        claim = self.claim
        if claim is None or claim.envelope == NULL or claim.busy:
            return
        if self.endpoint.generation == fork.generation:
            post.unclaim(self.endpoint, claim.envelope, False)
