"""The receiver's half of a rendezvous. It picks the way, and moves one message at a time."""

import cython
from cython import NULL, address, bint, cast, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._linux.atomics import barrier
from cython.cimports.pinwire._linux.calls import now
from cython.cimports.pinwire._memory import borrowing, layout
from cython.cimports.pinwire._memory.ferries import has_failed
from cython.cimports.pinwire._protocol import (
    attaching,
    charts,
    frames,
    matching,
    reading,
    remote,
    routes,
    state,
    tags,
    ways,
)
from cython.cimports.pinwire._protocol.attaching import LEAST_PAST_CACHE
from cython.cimports.pinwire._protocol.frames import Note
from cython.cimports.pinwire._protocol.state import Channel, Op
from cython.cimports.pinwire._protocol.transfers import COPY, STEP
from cython.cimports.pinwire._transport import link
from cython.cimports.pinwire._transport.link import BULK, FRAME_ALIGNMENT


def start_transfers(channel: Channel) -> cython.void:
    while channel.transfer.op == NULL and channel.transfers.first != NULL:
        start(channel, cast(pointer[Op], channel.transfers.first))


def start(channel: Channel, op: pointer[Op]) -> cython.void:
    transfer, envelope = address(channel.transfer), op.envelope
    transfer.op, transfer.way, transfer.moved, transfer.began = op, COPY, 0, 0
    transfer.end, transfer.chart.pieces = op.nbytes, NULL
    if op.refusal or (op.nbytes == 0 and not channel.remote):
        conclude(channel, op.refusal)
        return
    if not envelope.offered:
        return
    if channel.remote:
        if not reading.begin(channel):
            clear(channel, frames.STREAM, 0)
        return
    runs = envelope.runs
    if envelope.flags & frames.CHARTED:
        if not read_chart(channel):
            return
        reach = transfer.chart.reach
        runs = layout.count_runs(transfer.chart.pieces, op.nbytes) if reach == charts.PRIVATE else 0
        if reach == charts.LOANED and suits_split(channel):
            clear(channel, frames.MAPPED_SPLIT, 0)
            return
        if reach == charts.LOANED or (reach > charts.LOANED and op.on_device):
            clear(channel, frames.MAPPED, 0)
            if reach != charts.LOANED:
                routes.begin(channel)
            return
    elif envelope.flags & frames.LENT:
        layout.start(address(transfer.remote), borrowing.pieces_of(envelope.bundle))
        clear(channel, frames.MAPPED, 0)
        return
    cma = frames.CMA_OFF if op.on_device else wanted_cma(channel, envelope.flags)
    reason = channel.cma_obstacle
    if cma != frames.CMA_OFF and not reason:
        most_runs: uint64_t = max(op.nbytes // frames.SHORTEST_RUN, 1)
        if not 0 < runs <= most_runs or layout.count_runs(op.cursor.first, op.nbytes) > most_runs:
            reason = frames.CMA_SCATTERED
    if envelope.flags & frames.SMALL or op.bounced:
        clear(channel, frames.STREAM, 0)
    elif cma == frames.CMA_AUTO or cma == frames.CMA_OFF:
        transfer.began = now()
        may_get: bint = cma == frames.CMA_AUTO and not reason
        may_split: bint = may_get and not channel.cannot_split
        clear(channel, ways.choose(address(channel.ways), op.nbytes, may_get, may_split), 0)
    elif reason:
        fall_back(channel, reason)
    else:
        clear(channel, frames.GET if cma == frames.CMA_GET else frames.PUT, 0)


def suits_split(channel: Channel) -> bint:
    """One core cannot fill the memory's bandwidth, so the sender puts some of a large window."""
    op = channel.transfer.op
    if op.on_device or op.nbytes < LEAST_PAST_CACHE or channel.cannot_split or channel.cma_obstacle:
        return False
    if wanted_cma(channel, op.envelope.flags) != frames.CMA_AUTO:
        return False
    most_runs = op.nbytes // frames.SHORTEST_RUN
    theirs = layout.count_runs(channel.transfer.chart.pieces, op.nbytes)
    return max(theirs, layout.count_runs(op.cursor.first, op.nbytes)) <= most_runs


def read_chart(channel: Channel) -> bint:
    transfer = address(channel.transfer)
    envelope = transfer.op.envelope
    data = state.meta_of(envelope) + state.table_size(envelope)
    loans = envelope.bundle if envelope.flags & frames.LENT else NULL
    chart, memory = address(transfer.chart), address(transfer.remote_pieces)
    error = charts.read(chart, data, envelope.address, envelope.nbytes, loans, memory)
    if error == errno.ENOMEM:
        clear(channel, frames.STREAM, 0)
    elif error:
        transfer.way = frames.STREAM
        state.break_off(channel, state.MALFORMED, b"a chart that makes no sense")
    else:
        layout.start(address(transfer.remote), chart.pieces)
    return not error


def wanted_cma(channel: Channel, flags: cython.int) -> cython.int:
    """Either side may turn it off. Otherwise a side that names a way wins, the receiver first."""
    theirs = flags & frames.CMA_BITS
    if flags & frames.SMALL or theirs == frames.CMA_OFF:
        return frames.CMA_OFF
    return theirs if channel.cma == frames.CMA_AUTO else channel.cma


def clear(channel: Channel, way: cython.int, fallback: cython.int) -> cython.void:
    """Tells the sender how the rest will move. Frames of earlier attempts are then ignored."""
    transfer = address(channel.transfer)
    op = transfer.op
    error: int64_t = 0
    if way == frames.GET or way == frames.SPLIT:
        error = attaching.locate_source(channel) if transfer.chart.pieces == NULL else 0
    elif way == frames.PUT:
        size: uint64_t = min(op.nbytes - transfer.moved, cast(uint64_t, STEP))
        error = attaching.grant(channel, way, transfer.moved, size)
    if error == -errno.EBUSY:
        way = frames.STREAM
    elif error:
        on_cma_error(channel, -error)
        return
    transfer.way, op.path = way, state.path_of_way(way)
    if frames.is_split(way):
        transfer.split.dealt = transfer.split.share = transfer.split.awaited = 0
        attaching.deal(channel)
        way = frames.GET if way == frames.SPLIT else frames.MAPPED  # if nothing was dealt
    if not transfer.granted:
        transfer.attempt += 1
        note = state.new_note(frames.CLEAR, op.envelope.slot, op.envelope.id, transfer.attempt)
        note.way, note.fallback, note.offset = way, fallback, transfer.moved
        state.add_note(channel, address(note))


def is_copying(channel: Channel) -> bint:
    """Whether the transfer in hand waits for this side alone."""
    way = channel.transfer.way
    if channel.transfer.op == NULL:
        return False
    if frames.is_split(way):
        return not channel.transfer.split.awaited
    return (way == frames.GET and not channel.remote) or way >= frames.MAPPED


def copy_step(channel: Channel) -> cython.void:
    transfer = address(channel.transfer)
    op = transfer.op
    size: int64_t = min(op.nbytes - transfer.moved, cast(uint64_t, STEP))
    if is_void(channel):
        return
    if transfer.route.taken:
        size = routes.step(channel)
    elif transfer.way == frames.MAPPED and op.on_device:
        channel.inbound.copy(address(op.cursor), address(transfer.remote), size)
    elif transfer.way == COPY and op.on_device:  # it was salvaged after the receive took it
        channel.inbound.scatter(address(op.cursor), op.envelope.data + transfer.moved, size)
    elif transfer.way == COPY:
        layout.copy(address(op.cursor), op.envelope.data + transfer.moved, size, layout.SCATTER)
    elif transfer.way == frames.MAPPED:
        too_large: bint = op.nbytes >= LEAST_PAST_CACHE
        layout.copy_between(address(op.cursor), address(transfer.remote), size, too_large)
    elif transfer.way == frames.GET:
        size = attaching.pull(channel, address(op.cursor), address(transfer.remote), size)
    else:
        size = attaching.pull_share(channel)
    if size < 0:
        on_cma_error(channel, -size)
    else:
        advance(channel, size)


def is_void(channel: Channel) -> bint:
    """Drops an offer that has been withdrawn, so that no more of it lands."""
    envelope = channel.transfer.op.envelope
    if not envelope.offered or channel.link.still_offered(envelope.slot, envelope.id):
        return False
    matching.drop_message(channel, envelope, state.SENDER_WITHDREW)
    return True


def read_stream(channel: Channel, chunks: cython.int) -> bint:
    """True if it read anything."""
    transfer = address(channel.transfer)
    note = cython.declare(Note)
    size: uint32_t = 0
    for turn in range(chunks):
        frame = channel.link.peek(BULK, address(size))
        if frame == NULL:
            return turn > 0
        note.kind = 0
        if size > FRAME_ALIGNMENT or (size == FRAME_ALIGNMENT and channel.remote):
            memcpy(address(note), frame, sizeof(Note))
        barrier()
        op, part = transfer.op, size - FRAME_ALIGNMENT
        if channel.link.unpoured:
            part = channel.link.unpoured
            note.offset += note.value - part
        current: bint = (
            op != NULL and transfer.way < frames.GET and note.attempt == transfer.attempt
        )
        if note.kind != frames.DATA or (
            current and (note.offset != transfer.moved or part > transfer.end - transfer.moved)
        ):
            state.break_off(channel, state.MALFORMED, b"streamed data out of place")
            return False
        if current and op.space == frames.WINDOWS and is_void(channel):
            current = False
        if channel.link.unpoured:
            part = remote.take_poured(channel, op if current else NULL)
            if current and part:
                advance(channel, part)
            if part > STEP // 4:
                break
            continue
        if current and op.on_device:
            channel.inbound.scatter(address(op.cursor), frame + FRAME_ALIGNMENT, part)
        elif current:
            to_memory: bint = transfer.way == frames.STREAM_TO_MEMORY
            how = layout.SCATTER_PAST_CACHE if to_memory else layout.SCATTER
            layout.copy(address(op.cursor), frame + FRAME_ALIGNMENT, part, how)
        channel.link.consume(BULK, size)
        if current:
            advance(channel, part)
    return True


def on_pushed(channel: Channel, note: pointer[Note]) -> cython.void:
    transfer = address(channel.transfer)
    if note.attempt != transfer.attempt:
        return
    if transfer.route.asked:
        routes.on_staged(channel, note)
    if not transfer.granted:
        return
    if note.value > cast(int64_t, transfer.granted):
        state.break_off(channel, state.MALFORMED, b"a put of more than was granted")
        return
    channel.link.revoke()
    transfer.granted = 0
    if frames.is_split(transfer.way):
        attaching.on_share_pushed(channel, note.value)
        advance(channel, max(note.value, 0))
        return
    if note.value <= 0:
        on_cma_error(channel, -note.value)
        return
    layout.skip(address(transfer.op.cursor), note.value)
    advance(channel, note.value)
    if transfer.op != NULL:
        clear(channel, frames.PUT, 0)


def on_cma_error(channel: Channel, code: int64_t) -> cython.void:
    transfer = address(channel.transfer)
    if transfer.way == frames.SPLIT:  # what has landed is not one stretch, so it starts again
        if transfer.granted:
            channel.link.revoke()
        transfer.granted = transfer.moved = 0
        layout.start(address(transfer.op.cursor), transfer.op.cursor.first)
    if is_void(channel):
        return  # the sender gave up and freed its array, which says nothing against CMA
    if channel.link.fate() >= link.CLOSED:
        clear(channel, frames.STREAM, 0)  # the pump is about to drop the offer
    else:
        channel.cma_obstacle = frames.CMA_FAILED
        if code == errno.EPERM or code == errno.EACCES:
            channel.cma_obstacle = frames.CMA_DENIED
        elif code == errno.ENOSYS:
            channel.cma_obstacle = frames.CMA_ABSENT
        elif code == errno.ESRCH:
            channel.cma_obstacle = frames.CMA_UNSEEN
        fall_back(channel, channel.cma_obstacle)


def fall_back(channel: Channel, reason: cython.int) -> cython.void:
    """Streams the rest, unless a side that asked for CMA by name is strict."""
    op = channel.transfer.op
    flags = op.envelope.flags
    channel.transfer.began = 0
    if (channel.strict and channel.cma != frames.CMA_AUTO) or (
        flags & frames.STRICT and flags & frames.CMA_BITS != frames.CMA_AUTO
    ):
        op.fallback = reason
        conclude(channel, state.PATH_REFUSED)
    else:
        state.count_fallback(channel, reason, True)
        clear(channel, frames.STREAM, reason)


def advance(channel: Channel, size: uint64_t) -> cython.void:
    transfer = address(channel.transfer)
    transfer.moved += size
    if transfer.op.on_device and not check_devices(channel):
        return
    if transfer.moved < transfer.op.nbytes:
        if transfer.moved == transfer.end:
            transfer.way, transfer.end, channel.behind = frames.MAPPED, transfer.op.nbytes, True
        return
    if transfer.began:
        ways.measure(address(channel.ways), transfer.moved, transfer.way, now() - transfer.began)
    conclude(channel, state.OK)


def check_devices(channel: Channel) -> bint:
    """Waits for the last copies, if all have been started. False if the transfer is off."""
    transfer = address(channel.transfer)
    op = transfer.op
    if transfer.moved < op.nbytes and not has_failed(channel.inbound.failure):
        return True
    op.failure = channel.inbound.finish()
    if transfer.route.taken:
        op.path = state.VIA_IPC if transfer.route.by_ipc > op.nbytes // 2 else state.VIA_BOUNCE
        if channel.link.fate() >= link.CLOSED:  # what a dead exporter's memory held is unknown
            matching.drop_message(channel, op.envelope, state.PEER_LOST)
            return False
    if not has_failed(op.failure):
        return True
    if is_void(channel):
        return False
    if op.space == frames.WINDOWS:
        conclude(channel, state.DEVICE_FAILED)
    else:
        matching.end_receive(channel, op, state.DEVICE_FAILED)
    return False


def conclude(channel: Channel, error: cython.int) -> cython.void:
    """Gives the verdict. If the sender withdrew first, the bytes may be torn and do not count."""
    op = channel.transfer.op
    envelope = op.envelope
    if op == address(channel.salvage):
        matching.account(channel, envelope)
        return
    # A remote sender has given its own verdict, unless it waits to hear of a refusal or a window.
    if envelope.offered and (not channel.remote or error or envelope.space == frames.WINDOWS):
        verdict: link.Verdict = link.TAKEN
        if error == state.DEVICE_FAILED:
            verdict = link.REFUSED_DEVICE
        elif error:
            verdict = link.REFUSED_MISMATCH if error == state.MISMATCH else link.REFUSED_PATH
        if channel.link.settle(False, envelope.slot, envelope.id, verdict) != verdict:
            matching.drop_message(channel, envelope, state.SENDER_WITHDREW)
            return
        if envelope.flags & frames.LENT:
            state.free_data(envelope)  # so that the sender finds its cells free
        note = state.new_note(frames.DONE, envelope.slot, envelope.id, 0)
        note.fallback, note.way = op.fallback, frames.STAGE if op.path == state.VIA_IPC else 0
        note.verdict = verdict
        state.add_note(channel, address(note))
    matching.stop_transfer(channel)
    tags.remove(address(channel.transfers), address(op.node))
    matching.complete(channel, op, error)
