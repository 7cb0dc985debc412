# The types of element, as in clones.h. Up to C128 they are the codes of `dtypes.CODED`.
cdef enum:
    BOOL = 1
    U64 = 9
    F16 = 10
    F32 = 11
    C64 = 13
    C128 = 14
    BF16 = 15
    LONG_DOUBLE = 16
    LONG_COMPLEX = 17

# The operations, as in clones.h and `names.OPS`.
cdef enum:
    SUM
    AVG
    PROD
    MIN
    MAX
    BAND

cdef void reduce(
    int type, int op, char* out, char** sources, int count, size_t size, int divisor
) noexcept nogil
