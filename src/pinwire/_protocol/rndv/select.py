"""The table of rendezvous methods, and the choice of one for each payload."""

import cython
from cython import NULL, address, bint, cast, pointer
from cython.cimports.libc import errno
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.host import imported
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import Channel, count_fallback, fail
from cython.cimports.pinwire._protocol.op import MALFORMED, arrays_size, header_of
from cython.cimports.pinwire._protocol.rndv import cma, source_map, tuner
from cython.cimports.pinwire._protocol.rndv.method import (
    LIKELY_FASTEST,
    NO,
    SOURCE_DEVICE,
    SOURCE_HERE,
    SOURCE_HIDDEN,
    SOURCE_PRIVATE,
    SOURCE_REMOTE,
    SOURCE_SHARED,
    YES,
    Method,
    RndvTransfer,
    methods,
)
from cython.cimports.pinwire._protocol.wire import METHODS
from cython.cimports.pinwire._util.debug import check

# Importing a method's module installs it.
from pinwire._protocol.rndv import device_ipc, local_copy, mapped, rdma_read, stream  # noqa: F401

# The first that says YES is taken. Failing that, the tuner picks among the rest that apply.
ORDER = cython.declare(cython.int[METHODS])
ORDER[:] = [
    wire.LOCAL_COPY,
    wire.RDMA_READ,
    wire.MAPPED_SPLIT,
    wire.MAPPED,
    wire.DEVICE_IPC,
    wire.GET,
    wire.PUT,
    wire.SPLIT,
    wire.STREAM,
    wire.STREAM_NONTEMPORAL,
    wire.STREAM_NONTEMPORAL_TARGET,
]
for number in range(cast(cython.int, METHODS)):
    if methods[number] == NULL:
        raise ImportError(
            f"the rendezvous method {number} is not installed: import its module above"
        )


def choose(channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
    """Returns the number of the method for a new transfer."""
    transfer.source = find_source(channel, transfer)
    find_cma(channel, transfer)
    candidates: cython.int = 0
    likely: cython.int = 0
    guess: cython.int = -1
    for index in range(cast(cython.int, wire.METHODS)):
        answer = cast(Method, methods[ORDER[index]]).applies(channel, transfer)
        if answer == YES:
            return ORDER[index]
        if answer != NO:
            candidates |= 1 << ORDER[index]
        if answer == LIKELY_FASTEST:
            guess = guess if likely else ORDER[index]
            likely |= 1 << ORDER[index]
    check(guess >= 0, "a stream or a mapped copy always applies")
    origin = tuner.FROM_SHARED if transfer.source == SOURCE_SHARED else tuner.FROM_PRIVATE
    transfer.tuner_key = tuner.key_for(origin, transfer.op.nbytes, transfer.runs)
    transfer.began = now() if transfer.next == NULL else 0
    return tuner.choose(address(channel.tuner), transfer.tuner_key, candidates, guess, likely)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def find_source(channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
    """Returns where the payload lies, and points `transfer.remote` at it if the RTS allows."""
    envelope = transfer.envelope
    transfer.peer_map.pieces = NULL
    if not envelope.at_sender:
        return SOURCE_HERE
    if channel.remote:
        return SOURCE_REMOTE
    if envelope.bundle != NULL and envelope.bundle.is_unmapped:
        count_fallback(channel, wire.MAPPING_FAILED, True)
        return SOURCE_HIDDEN
    if envelope.flags & wire.HAS_SOURCE_MAP:
        return read_source_map(channel, transfer)
    if not envelope.flags & wire.LENT:
        return SOURCE_PRIVATE
    layout.start(address(transfer.remote), imported.pieces_of(envelope.bundle))
    return SOURCE_SHARED


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def read_source_map(channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
    envelope = transfer.envelope
    data = header_of(envelope) + arrays_size(envelope)
    loans = envelope.bundle if envelope.flags & wire.LENT else NULL
    peer_map, memory = address(transfer.peer_map), address(transfer.remote_pieces)
    error = source_map.read(peer_map, data, envelope.address, envelope.nbytes, loans, memory)
    if error:
        if error != errno.ENOMEM:
            fail(channel, MALFORMED, b"a source map that makes no sense")
        return SOURCE_HIDDEN
    layout.start(address(transfer.remote), peer_map.pieces)
    if peer_map.reach == source_map.LOANED:
        return SOURCE_SHARED
    return (
        SOURCE_PRIVATE
        if peer_map.reach in (source_map.PRIVATE, source_map.STREAMED)
        else SOURCE_DEVICE
    )


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def find_cma(channel: Channel, transfer: pointer[RndvTransfer]) -> cython.void:
    """Finds whether CMA is wanted for the payload, and whether it could move it."""
    op, envelope, peer_map = transfer.op, transfer.envelope, address(transfer.peer_map)
    transfer.cma, transfer.cma_obstacle, transfer.is_tuned = wire.CMA_OFF, wire.NO_FALLBACK, False
    if transfer.source not in (SOURCE_PRIVATE, SOURCE_SHARED, SOURCE_DEVICE):
        return
    # A fetch has no caller to whom `strict` could report a refusal, so it always streams.
    is_fetch: bint = op == address(channel.receiving.fetch)
    if is_fetch or envelope.flags & wire.SMALL or op.bounced or op.on_device:
        return
    transfer.cma, transfer.cma_obstacle = (
        cma.wanted(channel, envelope.flags),
        channel.receiving.cma_obstacle,
    )
    transfer.is_tuned = transfer.cma in (wire.CMA_AUTO, wire.CMA_OFF)
    runs = envelope.runs
    if transfer.source == SOURCE_SHARED:
        runs = layout.count_runs(transfer.remote.first, op.nbytes)
    elif peer_map.pieces != NULL:
        is_private: bint = peer_map.reach == source_map.PRIVATE
        runs = layout.count_runs(peer_map.pieces, op.nbytes) if is_private else 0
    if not runs and transfer.cma != wire.CMA_OFF:
        runs = op.nbytes  # a sender lists its runs unless they are too short for CMA
    transfer.runs = max(runs, layout.count_runs(op.cursor.first, op.nbytes))
    # With shorter runs, the kernel's cost for each would outweigh CMA.
    is_too_scattered: bint = transfer.runs > max(op.nbytes // wire.MIN_RUN, 1)
    if is_too_scattered and transfer.cma != wire.CMA_OFF and not transfer.cma_obstacle:
        transfer.cma_obstacle = wire.CMA_SCATTERED
