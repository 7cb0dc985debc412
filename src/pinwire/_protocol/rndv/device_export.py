"""The sender's side of device IPC: descriptors, staging, and notices of what has been freed.

No driver says when a user frees an allocation, so those that the peer has mapped are checked in
turn, at each tick of the progress thread.
"""

import cython
from cython import NULL, address, bint, cast, p_void, pointer, sizeof
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Cursor, Piece
from cython.cimports.pinwire._memory.device.copiers import MOST_DEVICES, STAGING_SIZE, Ferry
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import (
    MALFORMED,
    Channel,
    Op,
    add_note,
    break_off,
    new_note,
    slot_holder,
    write_notes,
)
from cython.cimports.pinwire._protocol.rndv import source_map
from cython.cimports.pinwire._protocol.rndv.device_export import AUDIT_ON_OPEN, MOST_EXPORTS, Export
from cython.cimports.pinwire._protocol.rndv.source_map import Record
from cython.cimports.pinwire._protocol.wire import Note
from cython.cimports.pinwire._transport.link import MESSAGES
from cython.cimports.pinwire._util.buffer import extend
from cython.cimports.posix.unistd import close


def ferry_of(channel: Channel, device: uint32_t) -> p_void:
    if channel.outbound is None or device >= MOST_DEVICES:
        return NULL
    return channel.outbound.ferries[device]


def on_opened(channel: Channel, note: pointer[Note]) -> cython.void:
    if ferry_of(channel, note.slot) == NULL:
        break_off(channel, MALFORMED, b"a mapping of a device that it was never shown")
    elif channel.exported.size < MOST_EXPORTS * sizeof(Export):
        export = cast(pointer[Export], extend(address(channel.exported), sizeof(Export)))
        if export != NULL:
            export[0] = Export(note.offset, note.value, note.slot)
        channel.audit_due = min(channel.audit_due + 16, cast(uint64_t, AUDIT_ON_OPEN))


def audit(channel: Channel) -> cython.void:
    exports = cast(pointer[Export], channel.exported.data)
    count: uint64_t = channel.exported.size // sizeof(Export)
    turns: uint64_t = min(channel.audit_due, count)
    channel.audit_due = 0
    for _ in range(turns):
        channel.audited = channel.audited - 1 if 0 < channel.audited <= count else count - 1
        export = exports[channel.audited]
        ferry = ferry_of(channel, export.device)
        if not cast(Ferry, ferry).engine.is_current(export.base, export.generation):
            note = new_note(wire.RELEASED, 0, 0, 0)
            note.offset, note.value = export.base, export.generation
            add_note(channel, address(note))
            count -= 1
            exports[channel.audited] = exports[count]
    if channel.exported.size != count * sizeof(Export):
        channel.exported.size = count * sizeof(Export)
        write_notes(channel)
        channel.link.call_thread()  # an idle peer would keep the mapping


def write_handle(channel: Channel) -> cython.void:
    """Answers the WANT in hand, if there is room."""
    note = address(channel.wanted)
    op = cast(pointer[Op], slot_holder(address(channel.offers), note.slot))
    if op == NULL or op.id != note.id:
        note.kind = 0
        return
    record: pointer[Record] = NULL
    if op.chart_size:
        record = source_map.record_in(op.meta + op.meta_size - op.chart_size, note.offset)
    if record == NULL or record.handle_size:
        break_off(channel, MALFORMED, b"a request for a descriptor that there is not")
        return
    frame = channel.link.reserve(MESSAGES, sizeof(Note))
    if frame == NULL:
        return
    fd: cython.int = -1
    ferry = ferry_of(channel, record.home.index)
    outcome = cast(Ferry, ferry).engine.export_descriptor(record.base, record.length, address(fd))
    note.value = outcome.call == NULL
    if note.value:
        passed = channel.link.pass_descriptor(fd)
        close(fd)
        if not passed:
            return
    note.kind = wire.HANDLE
    memcpy(frame, note, sizeof(Note))
    channel.link.commit(MESSAGES, sizeof(Note))
    channel.urgent, note.kind = True, 0


def stage(channel: Channel, op: pointer[Op], size: uint64_t) -> bint:
    """Starts to copy the next bytes to the staging buffer. False if there is none for them."""
    layout.left_in_piece(address(op.cursor))
    ferry = ferry_of(channel, op.cursor.piece.device)
    if ferry == NULL or cast(Ferry, ferry).staging == NULL or size > STAGING_SIZE:
        return False
    piece = cython.declare(Piece)
    layout.set_flat(address(piece), cast(Ferry, ferry).staging, size)
    piece.device = op.cursor.piece.device
    target = Cursor(address(piece), address(piece), 0)
    channel.outbound.copy(address(target), address(op.cursor), size)
    channel.outbound.failure = channel.outbound.finish()
    return True
