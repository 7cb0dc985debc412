"""A group's ranks as the algorithms see them, and the fault that breaks it.

Each rank holds at most one fault, which says why collectives fail and from which one on. It
publishes that in its slot, where the host's other ranks adopt it. Faults from other hosts come in
through `revoke`.
"""

import array
import itertools

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, size_t, sizeof
from cython.cimports.cpython.bytearray import PyByteArray_AS_STRING
from cython.cimports.libc.stdint import INT64_MAX, int32_t, int64_t, uint32_t, uint64_t
from cython.cimports.libc.stdlib import free
from cython.cimports.libc.string import memcmp, memcpy, memset
from cython.cimports.pinwire._coll.call import (
    CALLS_DIFFERED,
    CLOSED,
    DIFFERENT,
    DONE,
    FAULTED,
    NO_FAULT,
    RAISED,
    RANK_CLOSED,
    RANK_GAVE_UP,
    RANK_LATE,
    RANK_LOST,
    Summary,
)
from cython.cimports.pinwire._coll.communicator import (
    BY_CMA,
    BY_MAPPING,
    INQUIRY_TIME,
    MAPPINGS,
    POLL_INTERVAL,
    Local,
    Schedule,
    ScheduleRow,
    check_signals,
    restore_thread,
    save_thread,
)
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import (
    add,
    fence,
    load,
    load64,
    lock,
    store,
    store64,
    swap,
    unlock,
)
from cython.cimports.pinwire._linux.liveness import has_ended
from cython.cimports.pinwire._linux.syscalls import eventfd_write, futex_wake, now
from cython.cimports.pinwire._protocol.channel import Channel
from cython.cimports.pinwire._protocol.progress import spin
from cython.cimports.pinwire._transport.shm.group_segment import (
    RANK_WORDS,
    GroupFault,
    GroupSegment,
    HostFile,
    process_of,
    slot_of,
)
from cython.cimports.pinwire._util.buffer import free_buffer
from cython.cimports.posix.mman import munmap

from pinwire._coll.schedules import Hypercube


@cython.final
@cython.no_gc
@cython.cclass
class Communicator:
    def __init__(
        self,
        rank: cython.int,
        hosts: list,
        processes: list,
        file: HostFile,
        offset: int64_t,
        salt: uint64_t,
        options: object,
        wake_fd: cython.int,
    ) -> None:
        """`hosts` has the ranks of each host, and `processes` each rank's entry in the file."""
        self.rank, self.size, self.hosts = rank, len(processes), len(hosts)
        self.kept, self.salt, self.generation = [], salt, fork.generation
        self.wake_fd = wake_fd
        self.ways = BY_MAPPING | (0 if options.cma == "off" else cast(cython.int, BY_CMA))
        limit = spin.MEASURED_LIMIT if options.spin is None else int(min(options.spin, 1e6) * 1e9)
        spin.set_limit(address(self.spin), limit)
        self.host_of = cast(pointer[int32_t], self.table(4 * self.size))
        self.by_host = cast(pointer[int32_t], self.table(4 * self.size))
        self.host_starts = cast(pointer[int32_t], self.table(4 * (self.hosts + 1)))
        self.channels = cast(pointer[p_void], self.table(sizeof(p_void) * self.size))
        position: cython.int = 0
        for host, ranks in enumerate(hosts):
            for member in ranks:
                self.host_of[member], self.by_host[position] = host, member
                position += 1
            self.host_starts[host + 1] = position
        self.host = self.host_of[rank]
        ranks = hosts[self.host]
        self.locals = cast(pointer[Local], self.table(sizeof(Local) * len(ranks)))
        self.sources = cast(pointer[p_char], self.table(sizeof(p_char) * len(ranks)))
        self.index, self.local_count = ranks.index(rank), len(ranks)
        for index in range(self.local_count):
            self.locals[index].rank = ranks[index]
            self.locals[index].process = process_of(file, processes[ranks[index]])
        self.cube = Hypercube(self.host, self.hosts)
        self.corners = self.cube.corners
        self.doubling = self.schedule(self.cube.recursive_doubling())
        self.halving = self.schedule(self.cube.recursive_halving())
        self.gathering = self.schedule(self.cube.allgather())
        self.broadcasts = cast(pointer[Schedule], self.table(sizeof(Schedule) * self.hosts))
        self.segment = GroupSegment(file, offset, self.index, self.local_count)
        self.header = self.segment.header
        self.slot = slot_of(self.header, self.index)

    def table(self, size: size_t) -> p_void:
        """Returns zeroed memory that lasts as long as the communicator."""
        memory = bytearray(size + 1)
        self.kept.append(memory)
        return PyByteArray_AS_STRING(memory)

    def schedule(self, steps: list) -> Schedule:
        rows: bytes = array.array("i", itertools.chain(*steps)).tobytes()
        memory = memcpy(self.table(len(rows)), cast(p_char, rows), len(rows))
        return Schedule(cast(pointer[ScheduleRow], memory), len(steps))

    def plan_broadcast(self, root: cython.int) -> cython.int:
        """Makes the schedule for a broadcast from that rank, which the algorithm cannot do."""
        host = self.host_of[root]
        if self.broadcasts[host].steps == NULL:
            self.broadcasts[host] = self.schedule(self.cube.broadcast(host))
        return 0

    def attach(self, rank: cython.int, channel: Channel) -> None:
        """Hands over the connection to a rank of another host."""
        self.kept.append(channel)
        fence()
        self.channels[rank] = cast(p_void, channel)
        self.wake()

    def poll(self) -> cython.int:
        """Returns why the running collective has to end, or DONE. Every slow wait calls it."""
        time = now()
        if not self.deadline:
            timeout = self.call.timeout
            self.deadline = INT64_MAX if timeout > INT64_MAX - time else time + timeout
            self.next_signals = time + POLL_INTERVAL
        if self.is_closed:
            return CLOSED
        self.look()
        if self.fails():
            return FAULTED
        if time >= self.deadline or (0 < self.latest_end <= time and not self.overdue):
            return self.time_out()
        if self.is_caller and time >= self.next_signals:
            self.next_signals = time + POLL_INTERVAL
            had_gil = self.has_gil
            self.take_gil()
            raised = check_signals()
            if not had_gil:
                self.release_gil()
            if raised:
                return RAISED
        return DONE

    def time_out(self) -> cython.int:
        if self.hosts > 1 and not self.overdue:
            self.overdue, self.deadline = self.number, now() + INQUIRY_TIME
            eventfd_write(self.wake_fd, 1)
            return DONE
        fault = cython.declare(GroupFault)
        clear(address(fault), RANK_LATE, self.number)
        for index in range(self.local_count):
            stamp = address(slot_of(self.header, index).stamps[self.round & 1])
            if index != self.index and load(address(stamp.round)) != self.round:
                include(address(fault), self.locals[index].rank)
        self.adopt(address(fault))
        return FAULTED

    def fails(self) -> bint:
        """Whether the fault applies to the running collective."""
        return load64(address(self.fault.kind)) != 0 and self.fault.first_call <= self.number

    def look(self) -> cython.void:
        """Adopts the faults that the host's other ranks have published, and notices deaths."""
        fault = cython.declare(GroupFault)
        for index in range(self.local_count if load(address(self.header.alert)) else 0):
            slot = slot_of(self.header, index)
            version = load(address(slot.fault_version))
            if index != self.index and version != self.locals[index].fault_version:
                fault = slot.fault
                fence()
                if version % 2 == 0 and load(address(slot.fault_version)) == version:
                    self.locals[index].fault_version = version
                    self.adopt(address(fault))
        fault.kind = NO_FAULT
        for index in range(self.local_count):
            slot = slot_of(self.header, index)
            if index == self.index or not has_ended(address(self.locals[index].process.life)):
                continue
            # A rank that had already seen a fault has published that, and is not its cause.
            if not (load(address(slot.is_closed)) or load(address(slot.is_broken))):
                if not fault.kind:
                    clear(address(fault), RANK_LOST, self.finished + 2)
                include(address(fault), self.locals[index].rank)
                fault.first_call = min(fault.first_call, slot.finished + 1)
        if fault.kind:
            self.adopt(address(fault))

    def blame(self, kind: cython.int, rank: cython.int, first_call: uint64_t) -> cython.void:
        fault = cython.declare(GroupFault)
        clear(address(fault), kind, first_call)
        include(address(fault), rank)
        self.adopt(address(fault))

    def adopt(self, fault: pointer[GroupFault]) -> cython.void:
        """Keeps the fault that strikes first, with all the ranks that it is known to concern."""
        if not NO_FAULT < fault.kind <= CALLS_DIFFERED:
            return
        own = address(self.fault)
        lock(address(self.guard))
        merged: GroupFault = fault[0]
        if own.kind == fault.kind and (own.kind == RANK_LOST or own.first_call == fault.first_call):
            merged.first_call = min(own.first_call, fault.first_call)
            for word in range(RANK_WORDS):
                merged.ranks[word] |= own.ranks[word]
        elif own.kind and own.first_call <= fault.first_call:
            merged = own[0]
        if not (self.is_broken or self.has_left) and memcmp(
            address(merged), own, sizeof(GroupFault)
        ):
            own.first_call = merged.first_call
            memcpy(own.ranks, merged.ranks, sizeof(own.ranks))
            store64(address(own.kind), merged.kind)
            self.fault_version += 2
            swap(address(self.slot.fault_version), self.fault_version - 1)
            self.slot.fault = merged
            store(address(self.slot.fault_version), self.fault_version)
            store(address(self.header.alert), 1)
            self.wake()
            if self.hosts > 1:
                eventfd_write(self.wake_fd, 1)
        unlock(address(self.guard))

    def conclude(self, ending: cython.int) -> cython.void:
        """Breaks the group after a collective has failed."""
        if ending == DIFFERENT:
            # The others find the difference for themselves, once they have finished this call.
            self.blame(CALLS_DIFFERED, self.rank, self.number + 1)
        elif ending != FAULTED and ending != CLOSED:
            self.blame(RANK_GAVE_UP, self.rank, self.number)
        lock(address(self.guard))
        self.is_broken, self.overdue = True, 0
        if self.fault.kind and not self.has_left:
            store(address(self.slot.is_broken), 1)
        unlock(address(self.guard))

    def wake(self) -> cython.void:
        add(address(self.events), 1)
        futex_wake(address(self.events))
        add(address(self.header.sleepers), 2)
        futex_wake(address(self.header.sleepers))

    def release_gil(self) -> cython.void:
        if self.has_gil:
            self.has_gil, self.thread_state = False, save_thread()

    def take_gil(self) -> cython.void:
        if self.is_caller and not self.has_gil:
            restore_thread(self.thread_state)
            self.has_gil = True

    def revoke(self, kind: cython.int, ranks: object, first_call: uint64_t) -> None:
        """Makes the collectives fail from `first_call` on."""
        fault = cython.declare(GroupFault)
        clear(address(fault), kind, first_call)
        for rank in ranks:
            if 0 <= rank < self.size:
                include(address(fault), rank)
        self.adopt(address(fault))

    def known_fault(self) -> tuple | None:
        """Returns the fault's kind, its ranks, and the first collective that it applies to."""
        if not self.has_left:
            self.look()
        lock(address(self.guard))
        fault: GroupFault = self.fault
        unlock(address(self.guard))
        if not fault.kind:
            return None
        ranks = [rank for rank in range(self.size) if fault.ranks[rank // 64] >> rank % 64 & 1]
        return fault.kind, tuple(ranks), fault.first_call

    def late_ranks(self, number: uint64_t) -> list:
        """The ranks of this host that have not begun that collective, or else that lag in it."""
        absent, rounds = [], {}
        for index in range(self.local_count):
            slot, rank = slot_of(self.header, index), self.locals[index].rank
            if slot.entered < number:
                absent.append(rank)
            # Round numbers wrap, so they are compared by their distance from this rank's.
            rounds[rank] = max(
                cast(int32_t, slot.stamps[0].round - self.round),
                cast(int32_t, slot.stamps[1].round - self.round),
            )
        latest = max(rounds.values())
        # This rank may be waiting for another host.
        return absent or [one for one in rounds if rounds[one] < latest and one != self.leader]

    @property
    def leader(self) -> int:
        return self.locals[0].rank

    def claim_inquiry(self, number: uint64_t) -> bool:
        """Returns True for the first of the host's ranks that asks about that collective."""
        return swap(address(self.header.inquiry), number) != cast(uint32_t, number)

    def mark_dropped(self, members: object) -> None:
        """Tells this host's other ranks that they were dropped, even if they are stopped now."""
        for index in range(self.local_count):
            if self.locals[index].rank not in members:
                store(address(slot_of(self.header, index).is_dropped), 1)

    @property
    def is_dropped(self) -> bool:
        return load(address(self.slot.is_dropped)) != 0

    def has_closed(self, rank: cython.int) -> bool:
        """Whether a rank of this host has closed the group."""
        for index in range(self.local_count):
            if self.locals[index].rank == rank:
                return load(address(slot_of(self.header, index).is_closed)) != 0
        return False

    def summary_bytes(self) -> bytes | None:
        if self.summaries == NULL:
            return None
        return cast(p_char, self.summaries)[: self.size * sizeof(Summary)]

    def counts(self) -> dict:
        return self.counters

    def close(self, has_crashed: bint) -> None:
        """Fails the collectives that this rank has not finished, its running one included."""
        kind = cast(cython.int, RANK_LOST) if has_crashed else cast(cython.int, RANK_CLOSED)
        self.blame(kind, self.rank, self.finished + 1)
        self.is_closed = True
        self.wake()

    def leave(self) -> None:
        """Follows `close`, once no collective is running. The last to leave frees the segment."""
        lock(address(self.guard))
        self.has_left = True
        unlock(address(self.guard))
        swap(address(self.slot.is_closed), 1)
        for index in range(self.local_count):
            is_closed = load(address(slot_of(self.header, index).is_closed))
            if not (is_closed or has_ended(address(self.locals[index].process.life))):
                return
        self.segment.free_pages()

    def release_idle(self) -> cython.void:
        """Frees what only speeds up the next collective. None may be running."""
        for index in range(self.local_count if self.generation == fork.generation else 0):
            for mapping in self.locals[index].mappings[:MAPPINGS]:
                if mapping.base != NULL:
                    munmap(mapping.base, mapping.length)
            memset(self.locals[index].mappings, 0, sizeof(self.locals[index].mappings))
        free_buffer(address(self.scratch))
        free_buffer(address(self.arrivals))
        free_buffer(address(self.pieces))

    def __dealloc__(self) -> None:
        self.release_idle()
        free(self.summaries)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def clear(fault: pointer[GroupFault], kind: cython.int, first_call: uint64_t) -> cython.void:
    memset(fault, 0, sizeof(GroupFault))
    fault.kind, fault.first_call = kind, first_call


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def include(fault: pointer[GroupFault], rank: cython.int) -> cython.void:
    fault.ranks[rank // 64] |= cast(uint64_t, 1) << rank % 64
