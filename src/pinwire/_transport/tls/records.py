"""Moves a stream's bytes through OpenSSL, as a `Layer`.

OpenSSL reads and writes one record at a time. It does so in two buffers here, through a BIO, so
that one system call moves many records and a write never has to be tried again.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._linux import syscalls
from cython.cimports.pinwire._transport.stream.layer import Layer
from cython.cimports.pinwire._transport.tls import library
from cython.cimports.pinwire._transport.tls.library import calls
from cython.cimports.pinwire._transport.tls.records import BATCH, MAX_OVERHEAD, MAX_RECORD, Records
from cython.cimports.posix.uio import iovec

# A position in a list of runs. `offset` may reach past the first run, until `settle` is called.
Position = cython.struct(run=pointer[iovec], end=pointer[iovec], offset=uint64_t)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def settle(at: pointer[Position]) -> uint64_t:
    """Moves on to the run that has the position. Returns what is left of it, or 0 at the end."""
    while at.run != at.end and at.offset >= at.run.iov_len:
        at.offset -= at.run.iov_len
        at.run += 1
    return 0 if at.run == at.end else at.run.iov_len - at.offset


# Sending


def send(layer: pointer[Layer], runs: pointer[iovec], count: uint64_t) -> int64_t:
    """Counts a byte as sent only when the kernel has its whole batch.

    So the stream's own buffer shows whether anything is still to be sent, as it does without TLS.
    """
    records = cast(pointer[Records], layer)
    at = cython.declare(Position, Position(runs, runs + count, records.encrypted))
    sent: int64_t = 0
    while records.failure == NULL:
        if not flush(records):
            return sent if sent and errno.errno in (errno.EAGAIN, errno.EINTR) else -1
        sent += records.encrypted
        records.encrypted = 0
        if not settle(address(at)):
            return sent
        library.enter()
        while settle(address(at)) and has_room(records):
            write_record(records, address(at))
        library.leave()
    errno.errno = errno.EPIPE
    return -1


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def has_room(records: pointer[Records]) -> bint:
    return records.failure == NULL and records.outgoing.tail + MAX_RECORD + MAX_OVERHEAD <= BATCH


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write_record(records: pointer[Records], at: pointer[Position]) -> cython.void:
    data = cast(p_char, at.run.iov_base) + at.offset
    size: uint64_t = min(settle(at), cast(uint64_t, MAX_RECORD))
    if size == MAX_RECORD or at.run + 1 == at.end:
        at.offset += size
    else:  # short runs share a record
        data, size = records.gathered, 0
        while size < MAX_RECORD and settle(at):
            part: uint64_t = min(settle(at), MAX_RECORD - size)
            memcpy(data + size, cast(p_char, at.run.iov_base) + at.offset, part)
            at.offset += part
            size += part
    is_written: bint = True
    if records.written == records.records_per_key:
        records.written = 0
        records.key_updates += 1
        is_written = calls.SSL_key_update(records.ssl, library.SSL_KEY_UPDATE_NOT_REQUESTED) == 1
    if not is_written or calls.SSL_write(records.ssl, data, size) != cast(cython.int, size):
        records.failure = library.take_error()
    records.written += 1
    records.encrypted += size


def flush(records: pointer[Records]) -> bint:
    """Whether the kernel has taken all the ciphertext. If it has not, errno says why."""
    batch = address(records.outgoing)
    if batch.head < batch.tail:
        flags: cython.int = syscalls.MSG_DONTWAIT | syscalls.MSG_NOSIGNAL
        sent = syscalls.send(records.fd, batch.data + batch.head, batch.tail - batch.head, flags)
        if sent < 0:
            return False
        batch.head += sent
        if batch.head < batch.tail:
            errno.errno = errno.EAGAIN
            return False
    batch.head = batch.tail = 0
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def bio_write(bio: p_void, data: p_char, size: cython.int) -> cython.int:
    batch = address(cast(pointer[Records], calls.BIO_get_data(bio)).outgoing)
    calls.BIO_clear_flags(bio, library.BIO_FLAGS_READ | library.BIO_FLAGS_SHOULD_RETRY)
    part: uint32_t = min(cast(uint32_t, size), BATCH - batch.tail)
    memcpy(batch.data + batch.tail, data, part)
    batch.tail += part
    return part


# Receiving


def recv(layer: pointer[Layer], runs: pointer[iovec], count: uint64_t) -> int64_t:
    """OpenSSL checks a whole record before it gives out a byte of it, so no wrong byte lands."""
    records = cast(pointer[Records], layer)
    at = cython.declare(Position, Position(runs, runs + count, 0))
    received: int64_t = 0
    begin_reading(records)
    library.enter()
    while records.failure == NULL and settle(address(at)):
        room: cython.int = min(settle(address(at)), cast(uint64_t, MAX_RECORD))
        size = calls.SSL_read(records.ssl, cast(p_char, at.run.iov_base) + at.offset, room)
        if size <= 0:
            note_failure(records)
            break
        at.offset += size
        received += size
        if size < room and records.is_drained and records.incoming.head == records.incoming.tail:
            break  # this saves the call that would find nothing
    layer.has_input = (
        records.incoming.head < records.incoming.tail or calls.SSL_pending(records.ssl) > 0
    )
    library.leave()
    if records.failure != NULL or records.has_ended:
        layer.has_input = received != 0  # the next call reports the end
    return received or report_no_input(records)


def begin_reading(records: pointer[Records]) -> cython.void:
    records.is_drained = records.is_starved = False


def note_failure(records: pointer[Records]) -> cython.void:
    """Follows a call of OpenSSL's that did not succeed. Only a lack of input is harmless."""
    if not records.is_starved:
        records.failure = library.take_error()


def report_no_input(records: pointer[Records]) -> int64_t:
    """Returns what `recv` does when it has no byte to give, and sets errno."""
    if records.failure != NULL:
        errno.errno = errno.EBADMSG
    else:
        errno.errno = records.error if records.has_ended else errno.EAGAIN
    return -1 if errno.errno else 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def bio_read(bio: p_void, data: p_char, size: cython.int) -> cython.int:
    """Never reports the end of the socket. The stream's frames tell a close from a cut."""
    records = cast(pointer[Records], calls.BIO_get_data(bio))
    batch = address(records.incoming)
    if batch.head == batch.tail and not (records.is_drained or records.has_ended):
        refill(records, BATCH if records.reads_ahead else min(size, cast(cython.int, BATCH)))
    part: uint32_t = min(cast(uint32_t, size), batch.tail - batch.head)
    records.is_starved = not part
    if records.is_starved:
        calls.BIO_set_flags(bio, library.BIO_FLAGS_READ | library.BIO_FLAGS_SHOULD_RETRY)
        return -1
    memcpy(data, batch.data + batch.head, part)
    batch.head += part
    return part


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def refill(records: pointer[Records], room: cython.int) -> cython.void:
    size = syscalls.recv(records.fd, records.incoming.data, room, syscalls.MSG_DONTWAIT)
    records.incoming.head, records.incoming.tail = 0, max(size, 0)
    records.is_drained = size < room
    if size == 0 or (size < 0 and errno.errno != errno.EAGAIN and errno.errno != errno.EINTR):
        records.has_ended, records.error = True, errno.errno if size else 0


# The BIO


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def bio_control(bio: p_void, command: cython.int, number: cython.long, data: p_void) -> cython.long:
    return command == library.BIO_CTRL_FLUSH


def new_bio_method() -> p_void:
    """Returns the class of a BIO whose data is a `Records`, or NULL."""
    method = calls.BIO_meth_new(library.BIO_TYPE_SOURCE_SINK, b"pinwire")
    if method != NULL:
        calls.BIO_meth_set_read(method, bio_read)
        calls.BIO_meth_set_write(method, bio_write)
        calls.BIO_meth_set_ctrl(method, bio_control)
    return method
