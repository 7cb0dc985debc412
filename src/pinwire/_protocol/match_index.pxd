from pinwire._protocol.channel cimport Masked, Matcher
from pinwire._protocol.op cimport Envelope, Op
from pinwire._protocol.match_queue cimport Node, Selector, Tag

cdef enum:
    SHORT_SEARCH = 32  # a search that passes this many messages builds an index
    MAX_INDEXES = 16

# Represents a message in one index.
cdef struct Proxy:
    Node node
    Envelope* envelope
    Masked* index
    Proxy* next  # the same message's proxy in another index

cdef bint post(Matcher* matcher, Op* op) noexcept nogil
cdef void unpost(Matcher* matcher, Op* op) noexcept nogil
cdef Op* oldest_receive(Matcher* matcher, Tag tag) noexcept nogil
cdef Op* any_receive(Matcher* matcher) noexcept nogil
cdef void enqueue(Matcher* matcher, Envelope* envelope) noexcept nogil
cdef void dequeue(Matcher* matcher, Envelope* envelope) noexcept nogil
cdef Envelope* oldest_message(Matcher* matcher, Selector* selector) noexcept nogil
