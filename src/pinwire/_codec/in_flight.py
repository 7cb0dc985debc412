"""Tracks this process's unfinished operations and the memory they use, under the GIL.

Their arrays are indexed only when a send and a receive are under way at the same time.
"""

# ruff: noqa: F821 - `sends` and `receives` are declared in the .pxd

import cython
from cython import NULL, address, cast, pointer, sizeof
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.libc.string import memset
from cython.cimports.pinwire._codec.in_flight import InFlight, InFlightSet, InFlightSpan
from cython.cimports.pinwire._codec.packed import Packed
from cython.cimports.pinwire._codec.staging import arrays_of
from cython.cimports.pinwire._linux.syscalls import coarse_now, pthread_atfork
from cython.cimports.pinwire._memory.array import layout, overlap
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._memory.cache import interval_tree
from cython.cimports.pinwire._memory.cache.interval_tree import Range
from cython.cimports.pinwire._protocol import match_queue
from cython.cimports.pinwire._protocol.op import Op, is_finished


def add(entry: pointer[InFlight], side: pointer[InFlightSet]) -> cython.void:
    entry.side, entry.since = side, coarse_now()
    match_queue.append(address(side.entries), address(entry.node))


def remove(entry: pointer[InFlight]) -> cython.void:
    if entry.spans != NULL:
        for index in range(entry.span_count if entry.side != NULL else 0):
            interval_tree.remove(address(entry.side.spans), address(entry.spans[index].range))
        free(entry.spans)
    if entry.side != NULL:
        match_queue.remove(address(entry.side.entries), address(entry.node))
    entry.side, entry.spans = NULL, NULL


def mark_overlaps(packed: Packed, side: pointer[InFlightSet]) -> cython.int:
    for number in range(packed.count):
        if find_overlap(arrays_of(packed) + number, side) != NULL:
            packed.mark_staged(number)
    return 0


def find_overlap(piece: pointer[Piece], side: pointer[InFlightSet]) -> pointer[Op]:
    """Returns an unfinished operation that shares host memory with the piece, or NULL."""
    if piece.device or not piece.nbytes:
        return NULL
    index_new(side)
    low: int64_t = 0
    size = layout.extent_of(piece, address(low))
    start: uint64_t = cast(uint64_t, piece.base) + low
    found: pointer[Range] = interval_tree.overlapping(
        address(side.spans), 0, start, start + size, NULL
    )
    while found != NULL:
        span = cast(pointer[InFlightSpan], found)
        effort: int64_t = 1 << 20
        if not is_finished(span.op) and overlap.may_overlap(piece, span.piece, address(effort)):
            return span.op
        found = interval_tree.overlapping(address(side.spans), 0, start, start + size, found)
    return NULL


@cython.cfunc
@cython.exceptval(-1, check=False)
def index_new(side: pointer[InFlightSet]) -> cython.int:
    """Adds the entries that are not indexed yet, which are always at the end of the list."""
    low: int64_t = 0
    entry = cast(pointer[InFlight], side.entries.last)
    if entry == NULL or entry.spans != NULL:
        return 0
    while entry.node.prev != NULL and cast(pointer[InFlight], entry.node.prev).spans == NULL:
        entry = cast(pointer[InFlight], entry.node.prev)
    while entry != NULL:
        entry.spans, entry.span_count = (
            cast(pointer[InFlightSpan], calloc(entry.count + 1, sizeof(InFlightSpan))),
            0,
        )
        if entry.spans == NULL:
            raise MemoryError(f"cannot allocate an index of {entry.count} arrays")
        for number in range(entry.count):
            piece: pointer[Piece] = entry.pieces + number
            if piece.nbytes and not piece.device:
                span: pointer[InFlightSpan] = entry.spans + entry.span_count
                size = layout.extent_of(piece, address(low))
                span.op, span.piece = entry.op, piece
                span.range.start = cast(uint64_t, piece.base) + low
                span.range.end = span.range.start + size
                interval_tree.add(address(side.spans), address(span.range))
                entry.span_count += 1
        entry = cast(pointer[InFlight], entry.node.next)
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_child() -> cython.void:
    """Empties both sets after a fork, since the parent's operations never finish in the child."""
    for turn in range(2):
        side: pointer[InFlightSet] = address(sends) if turn else address(receives)
        entry = cast(pointer[InFlight], side.entries.first)
        while entry != NULL:
            entry.side, entry = NULL, cast(pointer[InFlight], entry.node.next)
        memset(side, 0, sizeof(InFlightSet))


pthread_atfork(NULL, NULL, in_child)
