"""One process's handle to one queue in shared memory. Queues, pipes and pools are built on it."""

import errno
import os
from multiprocessing.util import Finalize

import cython
from cython import NULL, address, bint, cast, pointer
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import load, load64, store, store64
from cython.cimports.pinwire._protocol.progress import spin
from cython.cimports.pinwire._queue import doorbell, tasks, waiting
from cython.cimports.pinwire._queue.event import notify, notify_all
from cython.cimports.pinwire._queue.items import decoding, encoding
from cython.cimports.pinwire._queue.items.encoding import Encoded
from cython.cimports.pinwire._queue.memory import linked_list, reclaim
from cython.cimports.pinwire._queue.memory.header import (
    FREE,
    RECORD_BITS,
    TAKEN,
    ItemBlock,
    make_state,
)
from cython.cimports.pinwire._queue.memory.heap import QueueHeap, block_of, data_of
from cython.cimports.pinwire._queue.memory.lease import close_heap
from cython.cimports.pinwire._queue.memory.segment import Segment
from cython.cimports.pinwire._queue.waiting import ALL_DONE, HUNG_UP, ITEM, READY, ROOM, wait

from pinwire._options import resolve
from pinwire._queue.descriptor import OwnedDescriptor
from pinwire._queue.items.shared_arrays import Loans

NEVER = cython.declare(int64_t, 2**63 - 1)


@cython.final
@cython.no_gc
@cython.cclass
class Fifo:
    """The queue on one side of a segment. With a mailbox, its items can lend shared arrays.

    A method's `peer` is a socket that reaches its end when nobody is left on the other side, or -1.
    """

    def __cinit__(
        self, segment: Segment, side: cython.int, mailbox: object = None, bell: object = None
    ) -> None:
        self.doorbell = bell or OwnedDescriptor(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
        self.doorbell_fd, self.side, self.mailbox = self.doorbell.fd, side & 1, mailbox
        heap: QueueHeap = QueueHeap.__new__(QueueHeap)
        heap.segment, heap.header, heap.users = segment, segment.root.headers + self.side, 1
        self.heap = heap
        seconds = resolve({}).spin
        longest = spin.MEASURED_LIMIT if seconds is None else int(min(seconds, 0.05) * 1e9)
        spin.set_limit(address(self.spinning), longest)

    def __reduce__(self) -> tuple:
        return Fifo, (self.heap.segment, self.side, self.mailbox, self.doorbell)

    def __dealloc__(self) -> None:
        if self.leave_tally is not None:
            self.leave_tally()  # which does nothing in a forked child
        if self.heap is not None:
            close_heap(self.heap)

    def limit(self, max_items: uint32_t, max_bytes: uint64_t) -> None:
        """A put waits while the queue has that many items or bytes. One of the two must be 0."""
        self.heap.header.max_items, self.heap.header.max_bytes = max_items, max_bytes

    def join_if_new(self) -> cython.int:
        segment = self.heap.segment
        if segment.generation != fork.generation:
            self.receipt, self.tally, self.leave_tally = NULL, None, None
            segment.join(segment.new_member())
        return 0

    def put(
        self, value: object, copy: bint, tag: uint32_t, deadline: int64_t, peer: cython.int
    ) -> cython.int:
        """Returns 0 at the deadline."""
        if not await_room(self, deadline, peer):
            return 0
        if copy or self.mailbox is None:
            block_id = self.store(encoding.encode(value, None))
            block_of(self.heap, block_id).tag = tag
        else:
            block_id = self.store_lending(value)
        return self.publish(block_id, deadline, peer)

    def put_raw(self, data: object, peer: cython.int) -> cython.int:
        await_room(self, NEVER, peer)
        return self.publish(self.store(encoding.raw(data)), NEVER, peer)

    def store(self, item: Encoded) -> uint32_t:
        """Returns a block that holds the item."""
        self.join_if_new()
        block_id = reclaim.allocate(self.heap, item.size())
        try:
            block_of(self.heap, block_id).is_raw = item.is_raw
            item.write(data_of(self.heap, block_id))
        except BaseException:
            reclaim.release(self.heap, block_id)
            raise
        return block_id

    def store_lending(self, value: object) -> uint32_t:
        """In a queue with a mailbox, a block's tag says which datagram is its own."""
        loans = Loans()
        block_id = self.store(encoding.encode(value, loans))
        if not loans.made:
            return block_id
        is_posted: bint = False
        try:
            tag = block_of(self.heap, block_id).tag = self.heap.segment.new_member()
            is_posted = self.mailbox.post((block_id, tag), loans, self.awaits_datagram)
        finally:
            if not is_posted:
                reclaim.release(self.heap, block_id)
        return block_id if is_posted else self.store(encoding.encode(value, None))

    def awaits_datagram(self, block_id: uint32_t, tag: uint32_t) -> bool:
        block: pointer[ItemBlock] = block_of(self.heap, block_id)
        if load64(address(block.state)) == FREE or load(address(block.tag)) != tag:
            return False
        return not reclaim.recover(self.heap, block_id)

    def publish(self, block_id: uint32_t, deadline: int64_t, peer: cython.int) -> cython.int:
        """Appends a block, or frees it and returns 0 if other producers keep the queue full."""
        is_appended: bint = False
        try:
            while not is_appended:
                is_appended = doorbell.append_and_ring(self.heap, self.doorbell_fd, block_id)
                if not is_appended and not await_room(self, deadline, peer):
                    return 0
        finally:
            if not is_appended:
                reclaim.release(self.heap, block_id)
        notify(address(self.heap.header.not_empty), 1)
        return 1

    def try_take(self) -> uint32_t:
        if not self.heap.header.counts_tasks:
            return linked_list.take(self.heap)
        if self.tally is None:
            tally = tasks.open_tally(self.heap)
            finalizer = Finalize(None, cast(object, tally).leave, exitpriority=0)
            if self.tally is None:  # or another thread came first
                self.tally, self.leave_tally = tally, finalizer
        return self.tally.take()

    def take(self, deadline: int64_t, peer: cython.int) -> uint32_t:
        """Returns the oldest item's block, or 0 at the deadline."""
        heap = self.heap
        self.join_if_new()
        block_id = self.try_take()
        while not block_id:
            if load(address(heap.header.is_watched)):
                doorbell.settle(heap, self.doorbell_fd)
            outcome = wait(heap, address(self.spinning), ITEM, deadline, peer)
            if outcome == HUNG_UP:
                raise EOFError
            if outcome != READY:
                return 0
            block_id = self.try_take()
        if heap.header.max_bytes:
            notify_all(address(heap.header.not_full))
        elif heap.header.max_items:
            notify(address(heap.header.not_full), 1)
        if load(address(heap.header.is_watched)):
            doorbell.settle(heap, self.doorbell_fd)
        return block_id

    def load(self, block_id: uint32_t) -> object:
        """Returns the object in a block that was taken."""
        block: pointer[ItemBlock] = block_of(self.heap, block_id)
        self.last_tag = tag = block.tag
        if self.receipt != NULL:
            store(address(self.receipt.tag), tag)
        cells = None
        if tag and self.mailbox is not None:
            try:
                cells = self.mailbox.collect((block_id, tag), self.awaits_datagram)
            except BaseException:
                reclaim.release(self.heap, block_id)
                raise
            store(address(block.tag), 0)
        return decoding.decode(self.heap, block_id, cells)

    def poll(self, deadline: int64_t, peer: cython.int) -> cython.int:
        """True if a receive would not wait."""
        heap = self.heap
        if not linked_list.is_empty(heap):
            return 1
        if load(address(heap.header.is_watched)):
            doorbell.settle(heap, self.doorbell_fd)
        outcome = wait(heap, address(self.spinning), ITEM, deadline, peer)
        if outcome == READY and deadline:
            notify(address(heap.header.not_empty), 1)  # the wake-up was meant for a consumer
        return outcome != waiting.TIMED_OUT

    def send(self, value: object, tag: uint32_t, peer: cython.int) -> None:
        self.put(value, True, tag, NEVER, peer)

    def receive(self, peer: cython.int) -> object:
        """Sets `last_tag` before it unpickles."""
        return self.load(self.take(NEVER, peer))

    def await_item(self, timeout: object) -> bool:
        return self.poll(waiting.read_deadline(timeout), -1) != 0

    def count(self) -> int:
        return linked_list.count(self.heap)

    def is_empty(self) -> bool:
        return cast(bint, linked_list.is_empty(self.heap))

    def is_full(self) -> bool:
        return cast(bint, linked_list.is_full(self.heap))

    def watch(self) -> None:
        """From now on the doorbell is readable while the queue has items."""
        if not load(address(self.heap.header.is_watched)):
            doorbell.watch(self.heap, self.doorbell_fd)

    def wake_all(self) -> None:
        """Has every sleeper look at its peer again."""
        notify_all(address(self.heap.header.not_empty))
        notify_all(address(self.heap.header.not_full))

    def count_tasks(self) -> None:
        self.heap.header.counts_tasks = True

    def finish_task(self) -> bool:
        """Returns False if every item that was ever put has been reported as done already."""
        self.join_if_new()
        return cast(bint, tasks.finish(self.heap, self.tally))

    def await_tasks(self, timeout: object) -> bool:
        self.join_if_new()
        deadline = waiting.read_deadline(timeout)
        return wait(self.heap, address(self.spinning), ALL_DONE, deadline, -1) == READY

    def new_worker(self) -> int:
        """Returns a number for `work_as` and `tags_taken_by`."""
        self.heap.header.keeps_taken = True
        return self.heap.segment.new_member()

    def work_as(self, member: uint32_t) -> None:
        """From now on a block of this process's, its receipt, has the tag of its latest item."""
        self.heap.segment.join(member)
        self.receipt = block_of(self.heap, reclaim.claim(self.heap, RECORD_BITS))
        self.receipt.tag = 0
        store64(address(self.receipt.state), make_state(TAKEN, self.heap.segment.member, 0))

    def tags_taken_by(self, member: uint32_t) -> list:
        """The tags of the last items that a dead worker took, finished or not."""
        self.join_if_new()
        return reclaim.take_over(self.heap, member)


@cython.cfunc
@cython.exceptval(-1, check=False)
def await_room(fifo: Fifo, deadline: int64_t, peer: cython.int) -> cython.int:
    outcome: cython.int = READY
    if peer >= 0 and waiting.has_hung_up(peer):
        outcome = HUNG_UP
    elif fifo.heap.header.max_items or fifo.heap.header.max_bytes:
        outcome = wait(fifo.heap, address(fifo.spinning), ROOM, deadline, peer)
    if outcome == HUNG_UP:
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))
    return outcome == READY
