"""Passes arrays that stay in the sender's shared memory, with a LEND frame for each.

The frames precede their message. The receiver keeps the arrays as views, or copies from them during
the rendezvous. Only a view is recorded as a loan. In a rendezvous the sender keeps the arrays alive
itself, and a copy that ends after the sender has withdrawn is discarded.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.pinwire._linux.atomics import barrier, lock, unlock
from cython.cimports.pinwire._memory.array.layout import MAX_AXES, Axis, Piece
from cython.cimports.pinwire._memory.cache.mappings import Key
from cython.cimports.pinwire._memory.host import arenas, exported, imported
from cython.cimports.pinwire._memory.host.arenas import Arena
from cython.cimports.pinwire._memory.host.imported import LoanTerms
from cython.cimports.pinwire._protocol import cancel, wire
from cython.cimports.pinwire._protocol.channel import Channel, fail
from cython.cimports.pinwire._protocol.local.shared_arrays import is_provisional
from cython.cimports.pinwire._protocol.op import (
    MALFORMED,
    NO_FILES,
    NO_LOAN,
    NO_MAPPING,
    NO_MEMORY,
    Op,
)
from cython.cimports.pinwire._protocol.wire import ArenaFrame, LendFrame
from cython.cimports.pinwire._transport.link import MESSAGES
from cython.cimports.posix.unistd import close


def write_loans(channel: Channel, op: pointer[Op]) -> bint:
    """Writes the LEND frames. False until all are written; sets `op.error` if one never can be."""
    lock(address(arenas.guard))
    if channel.sending.borrower == NULL:
        channel.sending.borrower = exported.open_borrower()
    while op.send.lent_written < op.send.lent_count and not channel.pending_error:
        piece = op.send.lent + op.send.lent_written
        if channel.sending.borrower == NULL:
            fail(channel, NO_MEMORY, b"the list of a reader's loans")
        elif piece.nbytes and not write_loan(channel, op, piece):
            break
        else:
            op.send.lent_written += 1
    unlock(address(arenas.guard))
    return op.send.lent_written == op.send.lent_count and not channel.pending_error


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write_loan(channel: Channel, op: pointer[Op], piece: pointer[Piece]) -> bint:
    cell = arenas.find(piece.base)
    if not exported.has_arena(channel.sending.borrower, cell.arena) and not write_arena(
        channel, cell.arena
    ):
        return False
    size: uint32_t = sizeof(LendFrame) + piece.ndim * sizeof(Axis)
    frame = cast(pointer[LendFrame], channel.link.reserve(MESSAGES, size))
    if frame == NULL:
        return False
    word: uint32_t = arenas.NO_WORD
    if op.viewed:
        loan = exported.lend(channel.sending.borrower, cell)
        if loan == NULL:
            op.error = NO_LOAN
            return False
        word = loan.word
    offset: uint64_t = piece.base - cast(p_char, cell.arena.header)
    if piece.ndim:
        memcpy(frame + 1, piece.axes, piece.ndim * sizeof(Axis))
    frame.kind, frame.ndim, frame.word = wire.LEND, piece.ndim, word
    frame.flags = wire.PROVISIONAL if is_provisional(op) else 0
    frame.flags |= wire.MUST_MAP if op.send.writable else 0
    frame.generation, frame.offset = cell.arena.generation, offset
    frame.run, frame.nbytes = piece.run, piece.nbytes
    channel.link.commit(MESSAGES, size)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write_arena(channel: Channel, arena: pointer[Arena]) -> bint:
    frame = cast(pointer[ArenaFrame], channel.link.reserve(MESSAGES, sizeof(ArenaFrame)))
    if frame == NULL:
        return False
    fd = exported.marked_descriptor(channel.sending.borrower, arena)
    passed = channel.link.pass_descriptor(fd)
    if fd != arena.fd:
        close(fd)
    if not passed:
        return False
    frame.kind, frame.generation = wire.ARENA, arena.generation
    frame.base, frame.length = cast(uint64_t, arena.header), arena.length
    channel.link.commit(MESSAGES, sizeof(ArenaFrame))
    if not exported.add_reader(channel.sending.borrower, arena):
        fail(channel, NO_MEMORY, b"the list of an arena's readers")
    return not channel.pending_error


def revoke_loans(channel: Channel, op: pointer[Op]) -> cython.void:
    """Takes back the provisional loans of a rendezvous that the peer has not taken."""
    lock(address(arenas.guard))
    for index in range(op.send.lent_written):
        cell = arenas.find(op.send.lent[index].base)
        if cell != NULL:
            exported.revoke(channel.sending.borrower, cell)
    unlock(address(arenas.guard))


def write_freed(channel: Channel) -> cython.void:
    lock(address(arenas.guard))
    while channel.sending.borrower.has_freed:
        frame = cast(pointer[ArenaFrame], channel.link.reserve(MESSAGES, sizeof(ArenaFrame)))
        if frame == NULL:
            break
        frame.kind, frame.generation = wire.FREED, exported.take_freed(channel.sending.borrower)
        channel.link.commit(MESSAGES, sizeof(ArenaFrame))
    unlock(address(arenas.guard))
    channel.link.wake_peer_thread()  # an idle peer would keep the mapping


def on_frame(channel: Channel, kind: cython.int, frame: p_char, size: uint32_t) -> bint:
    """Handles an ARENA, FREED or LEND frame. Returns False if it must stay in the lane."""
    error: cython.int = errno.EPROTO
    if kind != wire.LEND:
        error = on_arena(channel, frame, size)
    elif channel.receiving.arriving == NULL:
        error = on_loan(channel, frame, size)
    if error == errno.EPROTO:
        fail(channel, MALFORMED, b"shared memory that it does not have")
    elif error:
        cancel.end_posted(channel, NO_FILES if error == errno.EMFILE else NO_MAPPING)
    return not error


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def on_arena(channel: Channel, frame: p_char, size: uint32_t) -> cython.int:
    region = cython.declare(ArenaFrame)
    if size != sizeof(ArenaFrame):
        return errno.EPROTO
    memcpy(address(region), frame, sizeof(ArenaFrame))
    barrier()
    imported.remove_source(address(channel.receiving.imports), region.generation)
    if region.kind == wire.FREED:
        return 0
    fd = channel.link.next_descriptor()
    if fd < 0:
        return -fd
    key = cython.declare(Key)
    memset(address(key), 0, sizeof(Key))
    key.base, key.length, key.generation = region.base, region.length, region.generation
    error = imported.add_source(address(channel.receiving.imports), address(key), fd)
    if not error:
        channel.link.take_descriptor()
    return error


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def on_loan(channel: Channel, frame: p_char, size: uint32_t) -> cython.int:
    lend = cython.declare(LendFrame)
    axes = cython.declare(Axis[MAX_AXES])
    if size < sizeof(LendFrame):
        return errno.EPROTO
    memcpy(address(lend), frame, sizeof(LendFrame))
    barrier()
    if lend.ndim > MAX_AXES or size != sizeof(LendFrame) + lend.ndim * sizeof(Axis):
        return errno.EPROTO
    memcpy(axes, frame + sizeof(LendFrame), lend.ndim * sizeof(Axis))
    barrier()
    if channel.receiving.bundle != NULL and channel.receiving.bundle.count > wire.MAX_LOANS:
        return errno.EPROTO
    piece = Piece(
        cast(p_char, lend.offset), lend.nbytes, lend.run, address(axes[0]), lend.ndim, 0, NULL, 0
    )
    imports, bundle = address(channel.receiving.imports), address(channel.receiving.bundle)
    terms = LoanTerms(lend.word, lend.flags & wire.PROVISIONAL, lend.flags & wire.MUST_MAP)
    return imported.borrow(imports, lend.generation, terms, address(piece), bundle)


def end(channel: Channel) -> cython.void:
    """Releases the channel's shared-memory state. Existing views stay valid on both sides."""
    imported.free_bundle(channel.receiving.bundle)
    channel.receiving.bundle = NULL
    if channel.receiving.imports.cache != NULL:
        channel.counters.ipc_stats = channel.receiving.imports.cache.stats
        channel.counters.ipc_stats.entries = channel.counters.ipc_stats.bytes = 0
    imported.close_imports(address(channel.receiving.imports))
    if channel.sending.borrower != NULL:
        lock(address(arenas.guard))
        exported.end_borrower(channel.sending.borrower)
        channel.sending.borrower = NULL
        unlock(address(arenas.guard))
