# A ring of frames in shared memory, with one writer and one reader. Inline, as every message
# passes through it.
#
# A frame starts on a cache line with a word that holds its size, and the reader polls that word,
# so a small frame costs it one cache miss. The writer clears the word of the next frame before
# it publishes this one: otherwise old payload could pass for a frame.

from libc.stdint cimport uint32_t, uint64_t
from pinwire._linux.atomics cimport prefetch_for_write, fence, load, load64, store, store64, swap

cdef enum:
    LINE = 64
    PREFIX = 8
    MIN_PREPARED = 512
    MAX_PREPARED = 8192
    SHORT_LAP = 128 << 10  # where a ring wraps while it is new
    SHORT_LAPS = 2048      # that is, for its first 256 MiB
    WRAP = 1  # stored in place of a size when the next frame is at the ring's start

cdef struct Tail:
    uint64_t position
    uint32_t wanted  # set when the writer has found the ring full
    char padding[116]

cdef struct Ring:
    char* data
    Tail* tail
    uint32_t capacity
    uint32_t offset
    uint64_t position
    uint64_t known_tail  # the tail that the writer last read, or the reader last published
    uint64_t prepared    # writer: the position up to which cache lines have been claimed
    uint64_t flushed     # writer: the position at the last `prepare_next`
    uint32_t short_laps  # writer: how many more times it may wrap early
    uint32_t batch   # reader: bytes to consume before publishing
    bint next_clear  # writer: the word one line after `offset` is clear too
    bint full


cdef inline uint32_t footprint(uint32_t size) noexcept nogil:
    return (size + PREFIX + LINE - 1) & ~(LINE - 1)


cdef inline uint32_t* word_at(Ring* ring, uint32_t offset) noexcept nogil:
    return <uint32_t*>(ring.data + offset)


cdef inline bint has_room(Ring* ring, uint32_t needed) noexcept nogil:
    return ring.position + needed - ring.known_tail <= ring.capacity


cdef inline char* reserve_frame(Ring* ring, uint32_t size) noexcept nogil:
    cdef uint32_t needed = footprint(size) + 2 * LINE  # for the words that are cleared ahead
    cdef uint32_t rest = ring.capacity - ring.offset
    # The first use of a page costs as much as dozens of copies of it. So a ring may keep to its
    # first pages until it has carried enough to repay the others.
    cdef bint wraps_early = ring.short_laps and ring.offset >= SHORT_LAP
    cdef uint32_t skipped = rest if needed > rest or wraps_early else 0
    if not has_room(ring, skipped + needed):
        ring.known_tail = load64(&ring.tail.position)
    if not has_room(ring, skipped + needed):
        store(&ring.tail.wanted, 1)
        fence()
        ring.known_tail = load64(&ring.tail.position)
        if not has_room(ring, skipped + needed):
            ring.full = True
            return NULL
    if skipped:
        store(word_at(ring, 0), 0)
        store(word_at(ring, ring.offset), WRAP)
        ring.position += skipped
        ring.offset = 0
        ring.short_laps -= wraps_early
        ring.next_clear = False
    if size > MAX_PREPARED:  # so that `commit_frame` does not wait for the lines that it clears
        prefetch_for_write(ring.data + ring.offset + footprint(size))
        prefetch_for_write(ring.data + ring.offset + footprint(size) + LINE)
        ring.next_clear = False  # the caller may fill this frame, and then reserve a shorter one
    return ring.data + ring.offset + PREFIX


cdef inline void commit_frame(Ring* ring, uint32_t size) noexcept nogil:
    cdef uint32_t length = footprint(size)
    if length > LINE or not ring.next_clear:
        store(word_at(ring, ring.offset + length), 0)
    store(word_at(ring, ring.offset), size)
    ring.offset += length
    ring.position += length
    # Clearing early keeps that line's cache miss out of the next small frame's latency.
    store(word_at(ring, ring.offset + LINE), 0)
    ring.next_clear = True


cdef inline void prepare_next(Ring* ring) noexcept nogil:
    # Prefetches for the next frames, which are likely to be as long as those just written. The
    # first line is skipped, because the reader is polling it.
    cdef uint64_t written = min(ring.position - ring.flushed, <uint64_t>MAX_PREPARED)
    cdef uint64_t end = ring.position + written + MIN_PREPARED
    cdef uint64_t at = max(ring.prepared, ring.position + 2 * LINE)
    end = min(end, ring.position + ring.capacity - ring.offset, ring.known_tail + ring.capacity)
    while at < end:
        prefetch_for_write(ring.data + ring.offset + (at - ring.position))
        at += LINE
    ring.prepared, ring.flushed = at, ring.position


cdef inline bint has_new_room(Ring* ring) noexcept nogil:
    return ring.full and load64(&ring.tail.position) != ring.known_tail


cdef inline bint has_frame(Ring* ring) noexcept nogil:
    return load(word_at(ring, load(&ring.offset))) != 0


cdef inline uint32_t next_size(Ring* ring) noexcept nogil:
    # Returns 0 if the ring is empty. The size is untrusted input: check it with `lies_within`.
    cdef uint32_t size = load(word_at(ring, ring.offset))
    if size == WRAP and ring.offset:
        ring.position += ring.capacity - ring.offset
        store(&ring.offset, 0)
        size = load(word_at(ring, 0))
    return size


cdef inline bint lies_within(Ring* ring, uint32_t size) noexcept nogil:
    return PREFIX <= size < ring.capacity and ring.offset + footprint(size) < ring.capacity


cdef inline bint consume_frame(Ring* ring, uint32_t size) noexcept nogil:
    # Returns True if the writer is waiting for the room that this made.
    store(&ring.offset, ring.offset + footprint(size))
    ring.position += footprint(size)
    if ring.position - ring.known_tail < ring.batch:
        return False
    ring.known_tail = ring.position
    store64(&ring.tail.position, ring.position)
    fence()
    return load(&ring.tail.wanted) and swap(&ring.tail.wanted, 0)
