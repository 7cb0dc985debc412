from libc.stdint cimport int64_t, uint32_t
from pinwire._codec.header cimport ArrayEntry, ArrayHeader
from pinwire._codec.packed cimport Packed
from pinwire._memory.storages cimport Watch
from pinwire._util.buffer cimport Buffer

cdef enum:
    PREFETCH_DISTANCE = 8

# What shows quickly that a contiguous CPU tensor is as it was.
cdef struct TensorState:
    int64_t storage_size  # 0 if the entry is no such tensor
    Watch held            # on the storage that the template holds
    int dtype             # PyTorch's number for it

cdef class Template:
    cdef Packed packed
    cdef object root     # the message or the target, as the user gave it
    cdef list arrays     # by entry; None for one whose bytes are fixed
    cdef list tensors    # those of a target, or None
    cdef Buffer states   # a TensorState for each entry
    cdef Buffer scratch
    cdef bint has_moved  # ties and overlaps have yet to be found again

    cdef int refresh(self) except -1
    cdef int copy_to(self, Packed packed) except -1

    cdef int finish(self) except -1
    cdef int fix_unmatched(self) except -1
    cdef bint is_unchanged(self, object array, uint32_t number) except -1
    cdef int inspect_again(self, object array, uint32_t number) except -1
    cdef int remember(self, object array, uint32_t number) except -1
    cdef int untie(self) except -1
    cdef object refusal(self, uint32_t number, object problem)
    cdef ArrayHeader* header_of(self, uint32_t number) noexcept
    cdef ArrayEntry* entry_of(self, uint32_t number) noexcept
    cdef object holder_of(self, uint32_t number)

cdef Template for_message(object value, bint may_pickle)
cdef Template for_target(object target, bint may_pickle)
