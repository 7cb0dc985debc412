from pinwire._memory.array.layout cimport Piece

cdef enum:
    # In one step, after which Ctrl-C is heard.
    MOST_RUNS = 1 << 16
    MOST_BYTES = 64 << 20

cdef int describe(Piece* piece, object placed) except -1
