from libc.stdint cimport uint32_t, uint64_t
from pinwire._memory.cache.mappings cimport Key
from pinwire._memory.array.layout cimport Cursor, Piece
from pinwire._protocol.rndv.source_map cimport Record, Stretch
from pinwire._protocol.wire cimport Note
from pinwire._protocol.channel cimport Channel

cdef enum:
    MOST_MAPPINGS = 65536
    MOST_PARTS = 1024    # in one turn of the lock
    MOST_ROWS = 1 << 16  # in one part
    MOST_DOWNLOADED = 8 << 20  # in one turn: the driver waits for a copy to memory that is not pinned

cdef bint may_download(Channel channel) noexcept nogil
cdef void begin(Channel channel, bint downloads) noexcept nogil
cdef uint64_t step(Channel channel) noexcept nogil
cdef void on_staged(Channel channel, Note* note) noexcept nogil
cdef bint on_handle(Channel channel, char* frame, uint32_t size) noexcept nogil
cdef void on_released(Channel channel, Note* note) noexcept nogil
cdef void stop(Channel channel) noexcept nogil
cdef void end(Channel channel) noexcept nogil
cdef void wait_for_own_reads() noexcept nogil

cdef uint64_t take_steps(Channel channel) noexcept nogil
cdef Stretch* stretch_at(Channel channel, Cursor* source) noexcept nogil
cdef int device_for(Channel channel, Piece* target, Record* record) noexcept nogil
cdef int reach_at(Channel channel, Cursor* target, Cursor* source) noexcept nogil
cdef void ask(Channel channel, int reach, uint64_t most) noexcept nogil
cdef void copy_from(Channel channel, Piece piece, uint64_t offset, uint64_t size) noexcept nogil
cdef char* map_record(Channel channel, uint32_t number, int device) noexcept nogil
cdef void drop_descriptor(Channel channel) noexcept nogil
cdef int open_allocation(void* engine, Key* key, char** place) noexcept nogil
cdef void close_allocation(void* engine, Key* key, char* place) noexcept nogil
