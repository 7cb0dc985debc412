# What lies in a queue's shared memory. All zeros is an empty heap.

from libc.stdint cimport int64_t, uint32_t, uint64_t


cdef extern from "pinwire/_linux/atomics.h" nogil:
    bint compare_and_swap "__sync_bool_compare_and_swap"(uint64_t* word, uint64_t old, uint64_t new)
    int64_t add64 "pw_add"(int64_t* word, int64_t value)


cdef enum:
    MIN_BITS = 7          # size class n has blocks of 2**n bytes
    RECORD_BITS = 6       # this class holds no items: only its `ItemBlock`s are used
    SIZE_CLASSES = 47
    EXTENTS = 25          # extent n of a size class has the blocks numbered from 2**n to 2**(n+1)
    GROUP = 64            # the number of the first small block, and how many give up pages together
    MAX_SMALL_BITS = 14
    EXTENT_UNIT = 2 << 20
    MAX_MEMBER = (1 << 28) - 1
    UNSEEN = 1 << 28      # marks a member that has no lock, and so is never taken for dead

# A block's id is its size class, its number, and one bit that picks one of its two nodes.
# A position is a sequence number in the upper half of a word, and an id in the lower half.
cdef enum:
    NOTHING = 0     # the id that ends the list
    FIRST_NODE = 1  # the id of `Header.first`

# A block's state is a word: one of these kinds, the member that owns it, and a sequence number.
cdef enum:
    FREE
    OWNED   # being written, or lent to arrays
    QUEUED  # in the list under that sequence number, or about to be
    TAKEN   # being read

cdef struct ListNode:
    uint64_t next   # a position; at the end of the list it has this node's own sequence number
    uint64_t total  # the bytes of all items ever linked, up to and including this one

cdef struct ItemBlock:
    uint64_t state
    uint64_t size
    uint64_t committed  # how many of its bytes have pages
    uint32_t tag
    unsigned char is_raw
    # The node that was taken last stays in the list as its head, so the next item uses the other.
    unsigned char last_node
    ListNode nodes[2]

# All but the extents are hints. Only a block's state says whether it is free.
cdef struct BlockClass:
    int64_t resident # as in `QueueHeader`
    uint32_t cursor  # where the next search starts
    uint32_t end     # where searches wrap around
    uint32_t used    # no block from here on has ever been used
    uint32_t extents[<int>EXTENTS]  # offsets in the file, in units of EXTENT_UNIT; 0 if absent
    char padding[8]

# Words that different processes write are a pair of cache lines apart.
cdef struct QueueHeader:
    uint64_t head
    char after_head[120]
    uint64_t tail
    char after_tail[120]
    uint32_t not_empty  # an event
    char after_not_empty[124]
    uint32_t not_full   # an event
    char after_not_full[124]
    uint64_t tasks_done
    uint32_t all_done   # an event
    uint32_t rings      # see doorbell.py
    char after_rings[112]
    int64_t resident    # the sum of `Block.committed`; a kill can leave it too high
    int64_t trimmed_to  # what was resident after the last trim, if the queue was empty then
    uint64_t max_bytes
    uint32_t max_items
    uint32_t is_watched
    uint32_t keeps_taken  # what a dead member had taken stays until someone asks for it
    uint32_t counts_tasks
    char after_settings[88]
    ListNode first
    char after_first[112]
    BlockClass classes[<int>SIZE_CLASSES]

# The start of the file. A duplex pipe has a queue for each direction.
cdef struct Root:
    uint32_t units    # how much of the file has been given to extents
    uint32_t members  # how many member numbers have been given out
    char padding[120]
    QueueHeader headers[2]


cdef inline uint64_t make_state(uint64_t kind, uint64_t member, uint32_t sequence) noexcept nogil:
    return kind << 61 | member << 32 | sequence


cdef inline int kind_of(uint64_t state) noexcept nogil:
    return state >> 61


cdef inline uint32_t owner_of(uint64_t state) noexcept nogil:
    return (state >> 32) & (MAX_MEMBER | UNSEEN)


cdef inline uint32_t make_id(uint32_t bits, uint32_t number) noexcept nogil:
    return bits << 26 | number << 1


cdef inline uint32_t bits_of(uint32_t block_id) noexcept nogil:
    return block_id >> 26


cdef inline uint32_t number_of(uint32_t block_id) noexcept nogil:
    return (block_id >> 1) & ((1U << EXTENTS) - 1)


cdef inline uint32_t first_number(uint32_t bits) noexcept nogil:
    return GROUP if bits <= MAX_SMALL_BITS else 1


cdef inline uint64_t make_position(uint32_t sequence, uint32_t block_id) noexcept nogil:
    return <uint64_t>sequence << 32 | block_id


cdef inline uint32_t sequence_of(uint64_t position) noexcept nogil:
    return position >> 32
