from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Envelope, Op
from pinwire._protocol.match_queue cimport Selector, Tag
from pinwire._transport.link cimport RndvOutcome

cdef enum:
    MAX_QUICK_COPY = 128 << 10  # more than this is not copied while the GIL is held

cdef void seek_message(Channel channel, Op* op) noexcept nogil
cdef void receive_claimed(Channel channel, Op* op, Envelope* envelope) noexcept nogil
cdef void deliver(Channel channel, Envelope* envelope) noexcept nogil
cdef Op* take_receive(Channel channel, int space, Tag tag) noexcept nogil
cdef bint bind(Channel channel, Op* op, Envelope* envelope) noexcept nogil
cdef void resume(Channel channel, Op* op) noexcept nogil
cdef void complete(Channel channel, Op* op, int error) noexcept nogil
cdef Envelope* find_message(Channel channel, int space, Selector* selector) noexcept nogil
cdef void unqueue(Channel channel, Envelope* envelope) noexcept nogil
cdef void drop_message(Channel channel, Envelope* envelope, int error) noexcept nogil
cdef void discard(Channel channel, Envelope* envelope, RndvOutcome outcome) noexcept nogil
cdef void stop_fetch(Channel channel) noexcept nogil
cdef void account(Channel channel, Envelope* envelope) noexcept nogil
cdef void unpost(Channel channel, Op* op) noexcept nogil
cdef void unbind(Channel channel, Op* op) noexcept nogil
