# A key hash is a 128-bit hash of the keys that lead to an array in a structure. It lets a message
# and a target be matched by key without the GIL, and a long key costs nothing for each array below
# it.

from libc.stdint cimport uint64_t
from libc.string cimport memcpy
from pinwire._util.splitmix cimport advance, scramble

cdef struct KeyHash:
    uint64_t low
    uint64_t high


cdef inline KeyHash absorb(KeyHash key_hash, uint64_t word) noexcept nogil:
    key_hash.high ^= scramble(advance(key_hash.low + word))
    key_hash.low += word + scramble(key_hash.high)
    return key_hash


cdef inline KeyHash under_number(KeyHash key_hash, uint64_t number) noexcept nogil:
    return absorb(absorb(key_hash, 0), number)


cdef inline KeyHash under_text(KeyHash key_hash, int sort, const char* text, size_t size) noexcept nogil:
    # `sort` is 1 for an ASCII str and 2 for any other key, so that equal spellings hash apart.
    cdef uint64_t word
    cdef size_t done = 0
    key_hash = absorb(key_hash, size << 2 | sort)
    while done < size:
        word = 0
        memcpy(&word, text + done, min(size - done, 8))
        key_hash = absorb(key_hash, word)
        done += 8
    return key_hash


cdef inline bint same_hash(KeyHash one, KeyHash other) noexcept nogil:
    return one.low == other.low and one.high == other.high
