from libc.stdint cimport int64_t, uint64_t
from posix.uio cimport iovec

# What stands between a stream's buffers and its socket, as TLS does. Its functions return what
# `sendmsg` and `recvmsg` would on a socket that does not block, and set errno alike.
#
# `send` may have begun on bytes that it does not count, so the next call must start with those.
# `recv` fails with EBADMSG once the bytes that arrive are not those that the peer sent.
cdef struct Layer:
    int64_t (*send)(Layer* layer, iovec* runs, uint64_t count) noexcept nogil
    int64_t (*recv)(Layer* layer, iovec* runs, uint64_t count) noexcept nogil
    bint has_input  # `recv` has more to give, though the socket may not be readable
