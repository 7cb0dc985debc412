from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._transport.stream.layer cimport Layer
from posix.uio cimport iovec

cdef enum:
    MAX_RECORD = 16 << 10  # the most plaintext in one record
    MAX_OVERHEAD = 1024    # more than a record adds to that, with a key update before it
    BATCH = 8 * (<int>MAX_RECORD + <int>MAX_OVERHEAD)  # the most ciphertext in one system call
    KEY_SIZE = 32

# Ciphertext on its way between OpenSSL and the socket, from `head` to `tail`.
cdef struct Batch:
    char* data
    uint32_t head
    uint32_t tail

cdef struct Records:
    Layer layer  # comes first, so that a pointer to it is one to the whole
    void* ssl
    int fd
    char key[<int>KEY_SIZE]  # the pre-shared key, until the handshake has ended
    const char* failure      # OpenSSL's reason, once it has given up the connection

    Batch incoming
    bint reads_ahead  # takes more from the socket than OpenSSL has asked for
    bint is_drained   # the socket has had no more to give during this `recv`
    bint is_starved   # OpenSSL's latest call asked for bytes that have not arrived
    bint has_ended
    int error         # the errno with which the socket ended, or 0 for end of file

    Batch outgoing
    uint64_t encrypted  # the bytes of plaintext that `outgoing` stands for
    char* gathered      # room for one record's plaintext
    uint64_t written    # records
    uint64_t records_per_key
    uint64_t key_updates

cdef int64_t send(Layer* layer, iovec* runs, uint64_t count) noexcept nogil
cdef int64_t recv(Layer* layer, iovec* runs, uint64_t count) noexcept nogil
cdef bint flush(Records* records) noexcept nogil
cdef void begin_reading(Records* records) noexcept nogil
cdef void note_failure(Records* records) noexcept nogil
cdef int64_t report_no_input(Records* records) noexcept nogil
cdef void* new_bio_method() noexcept nogil
