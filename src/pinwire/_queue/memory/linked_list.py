"""The order of a queue's items: Michael and Scott's lock-free list, with blocks as its nodes.

One swap appends an item, and one swap of its block's state takes it. `head` and `tail` may lag by a
step, which anyone finishes, so a process that is killed or stopped holds up no other. Counts are
differences of sequence numbers, and so cannot go wrong.

A node may be reused while another process still looks at it. So whatever is read from a node counts
only if `head` or `tail` has not moved meanwhile.
"""

import cython
from cython import NULL, address, cast, pointer
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.pinwire._linux.atomics import load64, store64
from cython.cimports.pinwire._queue.memory.header import (
    FIRST_NODE,
    NOTHING,
    QUEUED,
    TAKEN,
    ItemBlock,
    ListNode,
    QueueHeader,
    compare_and_swap,
    kind_of,
    make_position,
    make_state,
    sequence_of,
)
from cython.cimports.pinwire._queue.memory.heap import QueueHeap, block_of

# What an item counts for at least, so that a limit on bytes also bounds the number of items.
MIN_CHARGE = cython.declare(uint64_t, 16)

# A place in the list, and what its node held.
End = cython.struct(position=uint64_t, node=pointer[ListNode], next=uint64_t, total=uint64_t)


def append(heap: QueueHeap, block_id: uint32_t) -> cython.int:
    """Appends a block that this process owns. Returns 0 if the queue is full."""
    block: pointer[ItemBlock] = block_of(heap, block_id)
    last = cython.declare(End)
    block_id |= not block.last_node
    node: pointer[ListNode] = address(block.nodes[block_id & 1])
    while True:
        find_last(heap, address(last))
        if is_full_at(heap, address(last)):
            return 0
        sequence: uint32_t = sequence_of(last.position) + 1
        store64(address(node.next), make_position(sequence, NOTHING))
        store64(address(node.total), last.total + max(block.size, MIN_CHARGE))
        store64(address(block.state), make_state(QUEUED, heap.segment.member, sequence))
        position = make_position(sequence, block_id)
        if compare_and_swap(address(last.node.next), last.next, position):
            compare_and_swap(address(heap.header.tail), last.position, position)
            return 1


def take(heap: QueueHeap) -> uint32_t:
    """Returns the id of the oldest item's block, which this process then owns, or 0."""
    head = cython.declare(End)
    while state := find_first(heap, address(head)):
        block_id: uint32_t = cast(uint32_t, head.next)
        block: pointer[ItemBlock] = block_of(heap, block_id)
        if compare_and_swap(address(block.state), state, make_state(TAKEN, heap.segment.member, 0)):
            block.last_node = block_id & 1
            compare_and_swap(address(heap.header.head), head.position, head.next)
            return block_id >> 1 << 1
    return 0


def is_empty(heap: QueueHeap) -> cython.int:
    head = cython.declare(End)
    return not find_first(heap, address(head))


def end_of_empty(heap: QueueHeap, value: pointer[uint64_t]) -> pointer[uint64_t]:
    """Returns a word that has `value` until the next item comes, or NULL if there is one now."""
    head = cython.declare(End)
    if find_first(heap, address(head)):
        return NULL
    value[0] = head.next
    return address(head.node.next)


def is_full(heap: QueueHeap) -> cython.int:
    last = cython.declare(End)
    find_last(heap, address(last))
    return is_full_at(heap, address(last))


def count(heap: QueueHeap) -> cython.int:
    head = cython.declare(End)
    while True:
        find_first(heap, address(head))
        last = appended(heap)
        if load64(address(heap.header.head)) == head.position:
            return last - sequence_of(head.position)


def appended(heap: QueueHeap) -> uint32_t:
    """How many items have ever been appended, modulo 2**32."""
    last = cython.declare(End)
    find_last(heap, address(last))
    return sequence_of(last.position)


@cython.cfunc
@cython.inline
@cython.exceptval(-1, check=False)
def read_end(heap: QueueHeap, word: pointer[uint64_t], end: pointer[End]) -> cython.int:
    while True:
        end.position = load64(word)
        block_id: uint32_t = cast(uint32_t, end.position)
        if block_id == FIRST_NODE:
            end.node = address(heap.header.first)
        else:
            end.node = address(block_of(heap, block_id).nodes[block_id & 1])
        end.next, end.total = load64(address(end.node.next)), load64(address(end.node.total))
        if load64(word) == end.position:
            return 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def find_last(heap: QueueHeap, last: pointer[End]) -> cython.int:
    """Moves `tail` to the last node. Nobody rewrites a node before that, so `tail`'s is whole."""
    while True:
        read_end(heap, address(heap.header.tail), last)
        if cast(uint32_t, last.next) == NOTHING:
            return 0
        compare_and_swap(address(heap.header.tail), last.position, last.next)


@cython.cfunc
@cython.exceptval(0, check=True)
def find_first(heap: QueueHeap, head: pointer[End]) -> uint64_t:
    """Moves `head` past what has been taken. Returns the state of the next item's block, or 0."""
    while True:
        read_end(heap, address(heap.header.head), head)
        if cast(uint32_t, head.next) == NOTHING:
            return 0
        state = load64(address(block_of(heap, cast(uint32_t, head.next)).state))
        if kind_of(state) == QUEUED and cast(uint32_t, state) == sequence_of(head.next):
            return state
        compare_and_swap(address(heap.header.head), head.position, head.next)


@cython.cfunc
@cython.exceptval(-1, check=False)
def is_full_at(heap: QueueHeap, last: pointer[End]) -> cython.int:
    header: pointer[QueueHeader] = heap.header
    head = cython.declare(End)
    if not (header.max_items or header.max_bytes):
        return 0
    read_end(heap, address(header.head), address(head))
    if not exceeds(header, address(head), last):
        return 0
    find_first(heap, address(head))  # a consumer may have died before it moved `head`
    return exceeds(header, address(head), last)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def exceeds(header: pointer[QueueHeader], head: pointer[End], last: pointer[End]) -> cython.bint:
    # This is negative if `head` has passed `last` since that was read.
    items = cast(cython.int, sequence_of(last.position) - sequence_of(head.position))
    if items <= 0:
        return False
    if header.max_items:
        return cast(uint32_t, items) >= header.max_items
    return last.total - head.total >= header.max_bytes
