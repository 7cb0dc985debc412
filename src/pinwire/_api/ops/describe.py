"""Describes what a connection is waiting for, for error messages and for `pending`."""

import cython
from cython import NULL, address, bint, cast, p_void, pointer, size_t, sizeof
from cython.cimports.libc.stdint import SIZE_MAX
from cython.cimports.pinwire._api.arguments import tag_to_int
from cython.cimports.pinwire._api.endpoint import Endpoint
from cython.cimports.pinwire._codec import in_flight
from cython.cimports.pinwire._codec.in_flight import InFlight, InFlightSet
from cython.cimports.pinwire._linux.syscalls import coarse_now
from cython.cimports.pinwire._protocol import match_queue, post, wire
from cython.cimports.pinwire._protocol.op import POSTED, Op, is_finished
from cython.cimports.pinwire._protocol.post import Seen
from cython.cimports.pinwire._util.buffer import Buffer, free_buffer

from pinwire._api.reports import Pending


def activity(op: pointer[Op], is_send: bint) -> str:
    """Returns a phrase such as "sending tag 5", to follow "while" in an error message."""
    if op.space != wire.USER:
        return "in a call" if op.space in (wire.CALLS, wire.REPLIES) else "accessing a window"
    if is_send:
        return f"sending tag {tag_to_int(op.node.tag)}"
    tag, mask = tag_to_int(op.recv.selector.tag), tag_to_int(op.recv.selector.mask)
    if match_queue.is_exact(address(op.recv.selector)):
        return f"receiving tag {tag}"
    return f"receiving tag {tag} under the mask {mask:#x}" if mask else "receiving any tag"


def queued_tags(endpoint: Endpoint) -> str:
    if not endpoint.receiving.queued:
        return "no message is queued"
    messages = list_messages(endpoint, 0, 65)
    found = list(dict.fromkeys([str(message[0]) for message in messages]))
    if not found:
        return "no message is queued"
    more = ", and more" if len(found) > 8 or len(messages) == 65 else ""
    return f"the queued messages have the tag{'s' * (len(found) > 1)} {', '.join(found[:8])}{more}"


def list_pending(endpoint: Endpoint) -> list:
    messages = list_messages(endpoint, 0, SIZE_MAX)
    time = coarse_now()
    rows = [("message", tag, nbytes, (time - at) / 1e9) for tag, nbytes, _, at in messages]
    for turn in range(2):
        side: pointer[InFlightSet] = (
            address(in_flight.sends) if turn else address(in_flight.receives)
        )
        entry = cast(pointer[InFlight], side.entries.first)
        # A garbage collection during this walk could end an operation, so the walk only copies
        # bytes and creates no tracked objects.
        entries = bytearray()
        while entry != NULL:
            if entry.channel == cast(p_void, endpoint) and not is_finished(entry.op):
                entries += cast(cython.p_char, entry)[: sizeof(InFlight)]
                entries += cast(cython.p_char, entry.op)[: sizeof(Op)]
            entry = cast(pointer[InFlight], entry.node.next)
        copies: cython.p_char = entries
        for number in range(len(entries) // (sizeof(InFlight) + sizeof(Op))):
            entry = cast(pointer[InFlight], copies + number * (sizeof(InFlight) + sizeof(Op)))
            op = cast(pointer[Op], entry + 1)
            age = (time - entry.since) / 1e9
            if op.space == wire.USER and turn:
                rows.append(("send", tag_to_int(op.node.tag), op.nbytes + op.viewed, age))
            elif op.space == wire.USER:
                has_tag: bint = (op.recv.selector.mask.low | op.recv.selector.mask.high) != 0
                nbytes = None if op.state == POSTED else op.nbytes + op.viewed
                rows.append(
                    ("recv", tag_to_int(op.recv.selector.tag) if has_tag else None, nbytes, age)
                )
            elif op.space == wire.REPLIES:
                rows.append(("reply", None, op.nbytes, age) if turn else ("call", None, None, age))
            elif op.space == wire.CALLS and turn and not op.node.tag.low:
                rows.append(("notify", None, op.nbytes, age))
            elif op.space == wire.ANSWERS:
                rows.append(("read", None, None, age))
            elif op.space == wire.WINDOWS and op.send.sync:
                rows.append(("write", None, op.nbytes, age))
    return sorted([Pending(*row) for row in rows], key=lambda one: -one.age)


def arrivals(endpoint: Endpoint, mark: object) -> tuple:
    """Returns a new mark, and the tags that were queued since `mark`.

    The tags are None if the result of any probe may have changed.
    """
    endpoint.check()
    after, requeued = mark or (0, endpoint.receiving.requeued)
    messages = list_messages(endpoint, after, SIZE_MAX)
    mark = messages[len(messages) - 1][2] if messages else after, endpoint.receiving.requeued
    if endpoint.error or endpoint.closing or endpoint.receiving.requeued != requeued:
        return mark, None
    return mark, [message[0] for message in messages]


def list_messages(endpoint: Endpoint, after: cython.ulonglong, most: size_t) -> list:
    """Returns the tag, size, order and arrival time of each queued message."""
    memory = Buffer(NULL, 0, 0)
    try:
        if not post.list_messages(endpoint, address(memory), after, most):
            raise MemoryError("cannot allocate a list of the queued messages")
        seen = cast(pointer[Seen], memory.data)
        return [
            (tag_to_int(seen[n].tag), seen[n].nbytes, seen[n].order, seen[n].queued_at)
            for n in range(memory.size // sizeof(Seen))
        ]
    finally:
        free_buffer(address(memory))
