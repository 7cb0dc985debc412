from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from pinwire._coll.call cimport Call, Summary
from pinwire._linux.atomics cimport Mutex
from pinwire._memory.array.layout cimport Cursor
from pinwire._protocol.channel cimport Spin
from pinwire._transport.shm.group_segment cimport GroupFault, SegmentHeader, RankProcess, GroupSegment, RankSlot
from pinwire._util.buffer cimport Buffer

cdef enum:
    POLL_INTERVAL = 50000000  # ns; the longest that a wait sleeps before it looks for a fault
    # After a timeout among several hosts, the ns for which a rank waits to be told who was late.
    INQUIRY_TIME = 2000000000
    MAPPINGS = 4              # how many of each rank's shared arenas stay mapped

# The ways in which one rank can read another's memory.
cdef enum:
    BY_MAPPING = 1
    BY_CMA = 2

# A row of a schedule, with the fields of `schedules.Step`.
cdef struct ScheduleRow:
    int32_t host, send_from, send_to, receive_from, receive_to, reduces

cdef struct Schedule:
    ScheduleRow* steps
    int count

cdef struct MappedArena:
    char* base
    uint64_t length, inode

# The rest of a stream of bytes.
cdef struct PartCursor:
    Cursor cursor
    uint64_t left
    uint64_t step    # the most bytes for one round
    bint is_offered  # the reader copies it straight from the writer's memory
    bint is_one_way, bypasses_cache

# What this rank keeps about one rank of its host, itself included.
cdef struct Local:
    int rank
    RankProcess* process
    uint32_t fault_version  # of the fault that was last read from its slot
    PartCursor outgoing, incoming
    char* mapped            # its input to the reduction, if that is read in place
    MappedArena mappings[<int>MAPPINGS]
    uint32_t next_mapping

cdef struct GroupCounters:
    uint64_t rounds, sleeps, messages, bytes_sent, bytes_buffered, bytes_mapped, bytes_by_cma

cdef class Communicator:
    # The ranks, which are fixed.
    cdef readonly int rank, size, hosts
    cdef int host
    cdef int index, local_count  # this rank's position among those of its host, and their number
    cdef Local* locals
    cdef int32_t* host_of        # by rank
    cdef int32_t* by_host        # the ranks, sorted by host
    cdef int32_t* host_starts    # where each host's ranks start in `by_host`, and then `size`
    cdef Schedule doubling, halving, gathering
    cdef Schedule* broadcasts    # by the root's host; each is made on first use
    cdef int corners
    cdef object cube
    cdef list kept               # the memory of the tables above, and the endpoints of `channels`
    cdef void** channels         # by rank; NULL until there is a connection
    cdef GroupSegment segment
    cdef SegmentHeader* header
    cdef RankSlot* slot
    cdef int ways                # BY_MAPPING and BY_CMA, while no rank has refused them
    cdef uint32_t generation
    cdef uint64_t salt           # tells this group's calls from any other's

    # The collective that is running, which only the thread that runs it touches.
    cdef Call* call
    cdef readonly uint64_t number
    cdef uint32_t round, rounds_in_call
    cdef uint32_t flags          # those of all the host's ranks in the latest round
    cdef bint is_checking        # the next round compares the ranks' calls
    cdef uint64_t balance
    cdef int64_t deadline, next_signals
    cdef bint has_gil, is_caller
    cdef void* thread_state
    cdef Spin spin
    cdef char** sources
    cdef uint64_t broadcasts_timed
    cdef int64_t copying_since
    cdef int64_t ns_per_mib[2]   # of the latest large broadcast by the buffers, and by CMA
    cdef Buffer scratch, arrivals, pieces
    cdef GroupCounters counters

    # Failure, which any thread may report. `guard` protects `fault` and `is_broken`.
    cdef Mutex guard
    cdef GroupFault fault
    cdef uint32_t fault_version
    cdef readonly bint is_broken, is_closed, has_left
    cdef readonly uint64_t finished  # how many collectives have succeeded
    cdef readonly uint64_t overdue   # the collective that waits to be told who is late, or 0
    cdef int64_t latest_end          # a deadline for any running collective, or 0
    cdef uint32_t events             # a futex word, raised by a fault or a new connection
    cdef int wake_fd                 # the eventfd of the thread that tells other hosts of faults
    cdef Summary* summaries          # one for each rank, after their calls have differed

    cdef int poll(self) noexcept nogil
    cdef bint fails(self) noexcept nogil
    cdef void look(self) noexcept nogil
    cdef void blame(self, int kind, int rank, uint64_t first_call) noexcept nogil
    cdef void conclude(self, int ending) noexcept nogil
    cdef void release_gil(self) noexcept nogil
    cdef void take_gil(self) noexcept nogil
    cdef void wake(self) noexcept nogil
    cdef int plan_broadcast(self, int root) except -1
    cdef void release_idle(self) noexcept

    cdef void adopt(self, GroupFault* fault) noexcept nogil
    cdef int time_out(self) noexcept nogil
    cdef Schedule schedule(self, list steps) except *
    cdef void* table(self, size_t size) except NULL

cdef extern from "Python.h" nogil:
    void* save_thread "PyEval_SaveThread"()
    void restore_thread "PyEval_RestoreThread"(void* state)
    int check_signals "PyErr_CheckSignals"()
