from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Op
from pinwire._protocol.wire cimport ControlFrame, Head

cdef bint take_slot(Channel channel, Op* op) noexcept nogil
cdef int describe_rts(Channel channel, Op* op, Head* head) noexcept nogil
cdef void on_answer(Channel channel, ControlFrame* control) noexcept nogil
cdef bint write_streams(Channel channel, int chunks) noexcept nogil
cdef void withdraw(Channel channel, Op* op, int error) noexcept nogil
cdef void withdraw_all(Channel channel, int error) noexcept nogil
