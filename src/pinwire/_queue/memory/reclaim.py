"""Hands out and takes back blocks, including those of dead processes, and frees idle pages.

There is no thread for this. A process looks for the dead before the heap grows, and frees pages
when it releases blocks. Nothing waits for either, so they cost only memory if they come late.
"""

import cython
from cython import address, bint, cast, pointer
from cython.cimports.libc.stdint import INT64_MAX, int64_t, uint32_t, uint64_t
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import load, load64, store, store64
from cython.cimports.pinwire._queue.memory import linked_list
from cython.cimports.pinwire._queue.memory.header import (
    FREE,
    MAX_MEMBER,
    MIN_BITS,
    OWNED,
    QUEUED,
    SIZE_CLASSES,
    TAKEN,
    BlockClass,
    ItemBlock,
    bits_of,
    compare_and_swap,
    first_number,
    kind_of,
    make_id,
    make_state,
    owner_of,
    sequence_of,
)
from cython.cimports.pinwire._queue.memory.heap import QueueHeap, block_of, floor_log2
from cython.cimports.pinwire._queue.memory.reclaim import MAX_IDLE_BYTES

from pinwire._util.interrupts import reraise_interrupt

MIN_RELEASED = cython.declare(int64_t, 2 << 20)


def claim(heap: QueueHeap, bits: uint32_t) -> uint32_t:
    """Returns the id of a block of that class, which this process owns."""
    block_id = heap.claim(bits)
    while not block_id:
        if not recover_class(heap, bits):
            heap.grow(bits)
        block_id = heap.claim(bits)
    return block_id


def allocate(heap: QueueHeap, size: uint64_t) -> uint32_t:
    """Returns the id of a block with pages for `size` bytes, which this process owns."""
    bits: uint32_t = floor_log2(size - 1) + 1 if size > 1 << MIN_BITS else MIN_BITS
    if bits >= SIZE_CLASSES:
        raise MemoryError(f"cannot allocate {size} bytes of shared memory for a queue")
    block_id = claim(heap, bits)
    block: pointer[ItemBlock] = block_of(heap, block_id)
    block.size, block.tag = size, 0
    if block.committed < size:
        try:
            commit(heap, block_id, size)
        except BaseException:
            give_up(heap, block_id)
            raise
    return block_id


@cython.cfunc
@cython.exceptval(-1, check=False)
def commit(heap: QueueHeap, block_id: uint32_t, size: uint64_t) -> cython.int:
    try:
        return heap.commit(block_id, size)
    except MemoryError as error:
        reraise_interrupt(error)
    trim(heap, 0, 0)
    return heap.commit(block_id, size)


def release(heap: QueueHeap, block_id: uint32_t) -> cython.int:
    """Frees a block that this process owns, and trims the heap now and then."""
    block: pointer[ItemBlock] = block_of(heap, block_id)
    heap.released += block.committed
    store64(address(block.state), FREE)
    resident: int64_t = heap.header.resident
    if resident <= MAX_IDLE_BYTES:
        heap.released = 0
        return 0
    if linked_list.is_empty(heap):
        # Other consumers may have released most of it.
        is_due: bint = max(heap.released, resident - heap.header.trimmed_to) >= MIN_RELEASED
    else:
        is_due = heap.released >= resident // 8
    return trim(heap, MAX_IDLE_BYTES, bits_of(block_id)) if is_due else 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def give_up(heap: QueueHeap, block_id: uint32_t) -> cython.int:
    """Frees a block that may have more pages than it has counted."""
    if first_number(bits_of(block_id)) == 1:
        heap.punch(block_id, 1)
    store64(address(block_of(heap, block_id).state), FREE)
    return 0


def recover(heap: QueueHeap, block_id: uint32_t) -> cython.int:
    """Frees the block if its owner has died, unless it is in the list. Returns 1 if it did."""
    block: pointer[ItemBlock] = block_of(heap, block_id)
    state = load64(address(block.state))
    if state == FREE or (kind_of(state) == TAKEN and heap.header.keeps_taken):
        return 0
    if kind_of(state) == QUEUED:
        # `head` never passes an item that has not been taken. So if it has passed this sequence
        # number and the state stands, the block was never linked.
        head = sequence_of(load64(address(heap.header.head)))
        if cast(cython.int, cast(uint32_t, state) - head) > 0:
            return 0
    return heap.segment.has_left(owner_of(state)) and free_for_owner(heap, block_id, state)


@cython.cfunc
@cython.exceptval(-1, check=False)
def free_for_owner(heap: QueueHeap, block_id: uint32_t, state: uint64_t) -> cython.int:
    block: pointer[ItemBlock] = block_of(heap, block_id)
    linked_list.is_empty(heap)  # moves `head` on, in case the owner died just after it took this
    if not compare_and_swap(address(block.state), state, make_state(OWNED, heap.segment.member, 0)):
        return 0
    head: uint32_t = cast(uint32_t, load64(address(heap.header.head)))
    if head >> 1 == block_id >> 1:
        block.last_node = head & 1
    give_up(heap, block_id)
    return 1


@cython.cfunc
@cython.exceptval(-1, check=False)
def recover_class(heap: QueueHeap, bits: uint32_t) -> cython.int:
    recovered: bint = False
    for number in range(first_number(bits), load(address(heap.header.classes[bits].end))):
        recovered |= recover(heap, make_id(bits, number))
    return recovered


def take_over(heap: QueueHeap, member: uint32_t) -> list:
    """Frees the blocks that a dead member had taken, and returns their tags."""
    tags = []
    for bits in range(cast(uint32_t, SIZE_CLASSES)):
        for number in range(first_number(bits), load(address(heap.header.classes[bits].used))):
            block: pointer[ItemBlock] = block_of(heap, make_id(bits, number))
            state = load64(address(block.state))
            if kind_of(state) == TAKEN and owner_of(state) & MAX_MEMBER == member:
                tags.append(block.tag)
                free_for_owner(heap, make_id(bits, number), state)
    return tags


def trim(heap: QueueHeap, kept: int64_t, in_use: uint32_t) -> cython.int:
    """Frees idle pages if they exceed `kept` bytes and as many again as wait in the queue.

    The size class `in_use` gives up only the excess. The others give up everything, or a burst of
    one size would take the room of the sizes that came after it.
    """
    if heap.segment.generation != fork.generation:
        heap.segment.join(heap.segment.new_member())
    heap.released = 0
    excess: int64_t = -kept
    for bits in range(cast(uint32_t, SIZE_CLASSES)):
        size_class: pointer[BlockClass] = address(heap.header.classes[bits])
        for number in range(first_number(bits), size_class.used if size_class.resident else 0):
            recover(heap, make_id(bits, number))
            block: pointer[ItemBlock] = block_of(heap, make_id(bits, number))
            kind = kind_of(load64(address(block.state)))
            if kind == FREE:
                excess += block.committed
            elif kind == QUEUED and kept:
                excess -= block.committed
    for bits in range(cast(uint32_t, SIZE_CLASSES) if excess > 0 else 0):
        if bits != in_use and heap.header.classes[bits].resident:
            excess -= trim_class(heap, bits, INT64_MAX)
    if excess > 0:
        trim_class(heap, in_use, excess)
    heap.header.trimmed_to = heap.header.resident if linked_list.is_empty(heap) else 0
    return 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def trim_class(heap: QueueHeap, bits: uint32_t, wanted: int64_t) -> int64_t:
    """Starts from the last block, which is the one that `claim` comes to last."""
    size_class: pointer[BlockClass] = address(heap.header.classes[bits])
    step = first_number(bits)
    number: uint32_t = load(address(size_class.used))
    freed: int64_t = 0
    while number > step and freed < wanted:
        number -= step
        freed += trim_blocks(heap, make_id(bits, number), step)
    if freed and linked_list.is_empty(heap):
        # Otherwise a queue that is never empty would go round all the blocks that have no pages.
        store(address(size_class.end), cast(uint32_t, 2) << floor_log2(number))
    return freed


@cython.cfunc
@cython.exceptval(-1, check=False)
def trim_blocks(heap: QueueHeap, block_id: uint32_t, count: uint32_t) -> int64_t:
    """Frees the pages of up to GROUP neighbours if they are all free, and returns their size."""
    blocks: pointer[ItemBlock] = block_of(heap, block_id)
    committed: int64_t = 0
    for index in range(count):
        committed += blocks[index].committed
    if not committed:
        return 0
    owned = make_state(OWNED, heap.segment.member, 0)
    claimed: uint32_t = 0
    while claimed < count and compare_and_swap(address(blocks[claimed].state), FREE, owned):
        claimed += 1
    if claimed == count:
        heap.punch(block_id, count)
    for index in range(claimed):
        store64(address(blocks[index].state), FREE)
    return committed if claimed == count else 0
