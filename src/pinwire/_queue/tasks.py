"""The unfinished tasks of a `JoinableQueue`.

They are the items ever appended, less the calls of `task_done`. A killed consumer never makes its
call, so each consumer also keeps a tally of the tasks that it has taken and not finished. Once the
queue is empty and only the killed have any, there is nothing left to wait for.
"""

from __future__ import annotations

import cython
from cython import address, cast, pointer
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.pinwire._linux.atomics import add, load, load64, store, store64
from cython.cimports.pinwire._queue.event import notify_all
from cython.cimports.pinwire._queue.memory import linked_list, reclaim
from cython.cimports.pinwire._queue.memory.header import (
    FREE,
    OWNED,
    RECORD_BITS,
    UNSEEN,
    ItemBlock,
    compare_and_swap,
    first_number,
    make_id,
    make_state,
    owner_of,
)
from cython.cimports.pinwire._queue.memory.heap import QueueHeap, block_of


@cython.final
@cython.no_gc
@cython.cclass
class TaskCounts:
    def take(self) -> uint32_t:
        """Counts the task first, so that it is never both out of the queue and in no tally."""
        block_id: uint32_t = 0
        add(address(self.block.tag), 1)
        try:
            block_id = linked_list.take(self.heap)
        finally:
            if not block_id:
                add(address(self.block.tag), -1)
        return block_id

    def leave(self) -> None:
        """A consumer that leaves in good order may have passed its tasks on, so they stay."""
        if load(address(self.block.tag)):
            store64(address(self.block.state), make_state(OWNED, UNSEEN, 0))


def open_tally(heap: QueueHeap) -> TaskCounts:
    tally: TaskCounts = TaskCounts.__new__(TaskCounts)
    tally.heap, tally.block = heap, block_of(heap, reclaim.claim(heap, RECORD_BITS))
    store(address(tally.block.tag), 0)
    return tally


def finish(heap: QueueHeap, tally: TaskCounts | None) -> cython.int:
    """Returns 0 if every item that was ever put has been reported as done already."""
    done: pointer[uint64_t] = address(heap.header.tasks_done)
    while True:
        seen = load64(done)
        if cast(uint32_t, seen) == linked_list.appended(heap):
            return 0
        if compare_and_swap(done, seen, seen + 1):
            break
    if tally is not None and load(address(tally.block.tag)):
        add(address(tally.block.tag), -1)
    if linked_list.is_empty(heap):
        notify_all(address(heap.header.all_done))
    return 1


def are_done(heap: QueueHeap) -> cython.int:
    done: uint32_t = cast(uint32_t, load64(address(heap.header.tasks_done)))
    appended = linked_list.appended(heap)
    if done == appended:
        return 1
    if not linked_list.is_empty(heap):
        return 0
    end: uint32_t = load(address(heap.header.classes[cast(uint32_t, RECORD_BITS)].used))
    for number in range(first_number(RECORD_BITS), end):
        block: pointer[ItemBlock] = block_of(heap, make_id(RECORD_BITS, number))
        state = load64(address(block.state))
        if (
            state != FREE
            and load(address(block.tag))
            and not heap.segment.has_left(owner_of(state))
        ):
            return 0
    return appended == linked_list.appended(heap)  # a task may have put another before it finished
