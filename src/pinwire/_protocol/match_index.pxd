from pinwire._protocol.channel cimport Envelope, Masked, Matcher, Op
from pinwire._protocol.match_queue cimport Node, Selector, Tag

cdef enum:
    SHORT_SEARCH = 32  # messages
    MAX_INDEXES = 16

# Stands for a message in one index.
cdef struct Proxy:
    Node node
    Envelope* envelope
    Masked* index
    Proxy* next  # of the same message

cdef bint post(Matcher* matcher, Op* op) noexcept nogil
cdef void unpost(Matcher* matcher, Op* op) noexcept nogil
cdef Op* oldest_receive(Matcher* matcher, Tag tag) noexcept nogil
cdef Op* any_receive(Matcher* matcher) noexcept nogil
cdef void enqueue(Matcher* matcher, Envelope* envelope) noexcept nogil
cdef void dequeue(Matcher* matcher, Envelope* envelope) noexcept nogil
cdef Envelope* oldest_message(Matcher* matcher, Selector* selector) noexcept nogil
