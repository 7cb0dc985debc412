from libc.stdint cimport uint32_t
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Envelope, Op
from pinwire._protocol.rndv.method cimport RndvTransfer

cdef void enqueue(Channel channel, Op* op) noexcept nogil
cdef RndvTransfer* create(Channel channel, Op* op) noexcept nogil
cdef RndvTransfer* find(Channel channel, uint32_t attempt) noexcept nogil
cdef void stop(Channel channel, RndvTransfer* transfer) noexcept nogil
cdef bint must_go_on(Channel channel, Op* op) noexcept nogil
cdef void salvage(Channel channel, RndvTransfer* transfer) noexcept nogil


cdef inline RndvTransfer* newest(Channel channel) noexcept nogil:
    return <RndvTransfer*>channel.receiving.transfers


cdef inline RndvTransfer* of(Op* op) noexcept nogil:
    # NULL unless this receive is the one that its message's payload is moving to.
    cdef RndvTransfer* transfer = <RndvTransfer*>op.recv.envelope.transfer
    return transfer if transfer != NULL and transfer.op == op else NULL


cdef inline bint is_salvage(RndvTransfer* transfer) noexcept nogil:
    return transfer.op == &transfer.salvage
