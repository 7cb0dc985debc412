"""The receiver reads the payload with RDMA, over a remote link that supports it.

The source map holds the link's epoch, and then a `RemoteRun` for each run. When all reads have
completed, the receiver asks for an empty DATA frame. That frame gives the outcome, as the last
frame of any remote stream does, so bytes read from a withdrawn send are never accepted. Until then
a withdrawn receive leaves the message with its sender, and a failed read restarts it as a stream.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_const_char, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Cursor, Piece
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import Channel, fail
from cython.cimports.pinwire._protocol.op import MALFORMED, VIA_FABRIC, Op, arrays_size, header_of
from cython.cimports.pinwire._protocol.rndv.method import (
    LIGHT_WORK,
    NO,
    SOURCE_REMOTE,
    YES,
    Method,
    RndvTransfer,
    Step,
    fall_back,
    install,
    landed,
    send_cts,
)
from cython.cimports.pinwire._protocol.rndv.rdma_read import (
    MAX_READ,
    MAX_SOURCES,
    MIN_READ_WITH_REGISTRATION,
    ReadState,
)
from cython.cimports.pinwire._protocol.wire import ControlFrame, RemoteRun
from cython.cimports.pinwire._transport import mr_set
from cython.cimports.pinwire._transport.mr_set import MrTable
from cython.cimports.pinwire._util.buffer import Buffer, extend
from cython.cimports.posix.uio import iovec


@cython.final
@cython.cclass
class RdmaRead(Method):
    def __init__(self) -> None:
        self.reads_source = True

    def applies(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
        op = transfer.op
        if transfer.source != SOURCE_REMOTE or not transfer.envelope.flags & wire.HAS_SOURCE_MAP:
            return NO
        # The link counts the reads of all transfers together, so only one can tell when it is done.
        other = transfer.next
        while other != NULL:
            if other.method == self.number:
                return NO
            other = other.next
        # A target that is not registered yet, as that of `recv`, is registered for each read.
        is_new: bint = channel.link.rdma is not None and channel.link.rdma.needs_target
        if is_new and (op.recv.mr_table == NULL or not op.recv.mr_table.count):
            runs = layout.count_runs(op.cursor.first, op.nbytes)
            if op.nbytes < runs * MIN_READ_WITH_REGISTRATION:
                return NO
        return YES if pays(channel, op.cursor.first, op.nbytes) else NO

    def start(self, channel: Channel, transfer: pointer[RndvTransfer]) -> Step:
        envelope, reads = transfer.envelope, reads_of(transfer)
        epoch = cast(pointer[int64_t], header_of(envelope) + arrays_size(envelope))
        runs, size = cast(pointer[RemoteRun], epoch + 1), envelope.address - sizeof(int64_t)
        fits: bint = envelope.address >= sizeof(int64_t) and size % sizeof(RemoteRun) == 0
        if not (fits and is_sound(runs, size // sizeof(RemoteRun), transfer.op.nbytes)):
            reads.epoch = -1
            fail(channel, MALFORMED, b"a source map that makes no sense")
            return fall_back(wire.NO_FALLBACK)
        reads.epoch, reads.source = epoch[0], runs
        step = self.step(channel, transfer)
        if not step.falls_back:  # tells a sender with a short timeout that the transfer has begun
            send_cts(channel, transfer, self.number, 0)
        return step

    def next_work(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
        return LIGHT_WORK

    def step(self, channel: Channel, transfer: pointer[RndvTransfer]) -> Step:
        op, epoch = transfer.op, reads_of(transfer).epoch
        error = post(channel, op, reads_of(transfer))
        pending = channel.link.rdma.count_reads(epoch)
        if pending < 0 or (error and error != -errno.EAGAIN):
            layout.start(address(op.cursor), op.cursor.first)
        elif error or pending:
            return landed(0)
        else:
            transfer.moved = op.nbytes
        return fall_back(wire.NO_FALLBACK)

    def abort(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.void:
        channel.link.rdma.stop_reading(reads_of(transfer).epoch)

    def check_cts(
        self, channel: Channel, op: pointer[Op], cts: pointer[ControlFrame]
    ) -> p_const_char:
        if channel.remote and op.send.map_size:
            return NULL
        return b"a CTS for a method that does not suit the memory"


def pays(channel: Channel, pieces: pointer[Piece], nbytes: uint64_t) -> bint:
    """Whether the runs are long enough, on average, to be read one by one."""
    if channel.link.rdma is None or nbytes < channel.link.rdma.min_read:
        return False
    least = channel.link.rdma.min_read
    return layout.count_runs(pieces, nbytes) <= min(nbytes // least, cast(uint64_t, MAX_SOURCES))


def write_source_map(
    header: pointer[Buffer], pieces: pointer[Piece], nbytes: uint64_t, mr_table: pointer[MrTable]
) -> bint:
    """Appends a source map for RDMA reads to the header.

    Returns False, with the header unchanged, if memory runs out or some byte is not registered.
    """
    cursor = cython.declare(Cursor)
    run = cython.declare(iovec)
    layout.start(address(cursor), pieces)
    old_size = header.size
    written: bint = old_size % 8 == 0 and extend(header, sizeof(int64_t)) != NULL
    while written and nbytes:
        count: uint64_t = 1
        size: uint64_t = min(nbytes, layout.left_in_piece(address(cursor)))
        size = layout.list_runs(cursor, size, address(run), address(count))
        start = cast(uint64_t, run.iov_base)
        entry = mr_set.find(mr_table, start, size)
        source = cast(pointer[RemoteRun], extend(header, sizeof(RemoteRun)))
        written = entry != NULL and source != NULL
        if written:
            source[0] = RemoteRun(start - entry.origin, size, entry.key)
        layout.skip(address(cursor), size)
        nbytes -= size
    if not written:
        header.size = old_size
    return written


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_sound(sources: pointer[RemoteRun], count: uint64_t, nbytes: uint64_t) -> bint:
    for index in range(count):
        if not 0 < sources[index].size <= nbytes:
            return False
        nbytes -= sources[index].size
    return nbytes == 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def reads_of(transfer: pointer[RndvTransfer]) -> pointer[ReadState]:
    return cast(pointer[ReadState], transfer.scratch)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def post(channel: Channel, op: pointer[Op], reads: pointer[ReadState]) -> cython.int:
    """Posts reads until the link refuses one. Returns 0 once all are posted, or -errno."""
    run = cython.declare(iovec)
    while reads.posted < op.nbytes:
        source = reads.source
        count: uint64_t = 1
        size: uint64_t = min(source.size - reads.within, cast(uint64_t, MAX_READ))
        size = min(size, layout.left_in_piece(address(op.cursor)))
        size = layout.list_runs(op.cursor, size, address(run), address(count))
        local = mr_set.find(op.recv.mr_table, cast(uint64_t, run.iov_base), size)
        if local == NULL and op.cursor.piece.device:
            return -errno.EFAULT
        target, start = cast(p_char, run.iov_base), source.address + reads.within
        error = channel.link.rdma.read(reads.epoch, target, size, local, start, source.key)
        if error:
            return error
        layout.skip(address(op.cursor), size)
        reads.posted += size
        reads.within += size
        if reads.within == source.size:
            reads.source, reads.within = source + 1, 0
    return 0


install(RdmaRead(), wire.RDMA_READ, VIA_FABRIC)
