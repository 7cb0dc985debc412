from libc.stdint cimport uint32_t
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Envelope, Op
from pinwire._protocol.rndv.method cimport Transfer

cdef void enqueue(Channel channel, Op* op) noexcept nogil
cdef Transfer* create(Channel channel, Op* op) noexcept nogil
cdef Transfer* find(Channel channel, uint32_t attempt) noexcept nogil
cdef void stop(Channel channel, Transfer* transfer) noexcept nogil
cdef bint must_go_on(Channel channel, Op* op) noexcept nogil
cdef void salvage(Channel channel, Transfer* transfer) noexcept nogil


cdef inline Transfer* newest(Channel channel) noexcept nogil:
    return <Transfer*>channel.receiving.transfers


cdef inline Transfer* of(Op* op) noexcept nogil:
    # NULL unless this receive is the one that its message's payload is moving to.
    cdef Transfer* transfer = <Transfer*>op.recv.envelope.transfer
    return transfer if transfer != NULL and transfer.op == op else NULL


cdef inline bint is_salvage(Transfer* transfer) noexcept nogil:
    return transfer.op == &transfer.salvage
