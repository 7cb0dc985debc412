"""The sender's side of device IPC: descriptors, staging, and notices of what has been freed.

No driver says when a user frees an allocation, so those that the peer has mapped are checked in
turn, at each tick of the progress thread.
"""

import cython
from cython import NULL, address, bint, cast, p_const_void, p_void, pointer, sizeof
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.stdlib import qsort
from cython.cimports.libc.string import memcmp, memcpy, memmove
from cython.cimports.pinwire._linux.atomics import lock, unlock
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Cursor, Piece
from cython.cimports.pinwire._memory.device.copiers import MAX_DEVICES, STAGING_SIZE, DeviceCopier
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import (
    Channel,
    fail,
    send_control,
    slot_holder,
    write_controls,
)
from cython.cimports.pinwire._protocol.op import MALFORMED, NO_MEMORY, Op
from cython.cimports.pinwire._protocol.rndv import source_map
from cython.cimports.pinwire._protocol.rndv.device_export import (
    AUDIT_ON_OPEN,
    MAX_EXPORTS,
    Export,
    own_reads,
)
from cython.cimports.pinwire._protocol.rndv.source_map import DeviceAllocation
from cython.cimports.pinwire._protocol.wire import MAX_WANTED, ControlFrame, new_control
from cython.cimports.pinwire._transport.link import MESSAGES
from cython.cimports.pinwire._util.buffer import extend
from cython.cimports.posix.unistd import close


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def device_copier_of(channel: Channel, device: uint32_t) -> p_void:
    if channel.outbound is None or device >= MAX_DEVICES:
        return NULL
    return channel.outbound.device_copiers[device]


def on_opened(channel: Channel, control: pointer[ControlFrame]) -> cython.void:
    if device_copier_of(channel, control.slot) == NULL:
        fail(channel, MALFORMED, b"a mapping of a device that it was never shown")
    elif channel.devices.exported.size < MAX_EXPORTS * sizeof(Export):
        export = cast(pointer[Export], extend(address(channel.devices.exported), sizeof(Export)))
        if export != NULL:
            export[0] = Export(control.offset, control.value, control.slot)
        channel.devices.audit_due = min(
            channel.devices.audit_due + 16, cast(uint64_t, AUDIT_ON_OPEN)
        )
        channel.devices.may_be_mapped = True  # even if the CTS came too late for its send
        channel.devices.opened += 1
        if 2 * channel.devices.opened * sizeof(Export) > channel.devices.exported.size:
            drop_duplicates(channel)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def drop_duplicates(channel: Channel) -> cython.void:
    """The peer reports an allocation again each time that it maps it after an eviction."""
    exports = cast(pointer[Export], channel.devices.exported.data)
    count: uint64_t = channel.devices.exported.size // sizeof(Export)
    kept: uint64_t = 0
    if count > 1:
        qsort(exports, count, sizeof(Export), compare_exports)
    for index in range(count):
        if not kept or compare_exports(exports + kept - 1, exports + index):
            exports[kept] = exports[index]
            kept += 1
    channel.devices.exported.size, channel.devices.opened = kept * sizeof(Export), 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def compare_exports(first: p_const_void, second: p_const_void) -> cython.int:
    return memcmp(first, second, sizeof(Export))


def audit(channel: Channel) -> cython.void:
    exports = cast(pointer[Export], channel.devices.exported.data)
    count: uint64_t = channel.devices.exported.size // sizeof(Export)
    turns: uint64_t = min(channel.devices.audit_due, count)
    channel.devices.audit_due = 0
    for _ in range(turns):
        channel.devices.audited = (
            channel.devices.audited - 1 if 0 < channel.devices.audited <= count else count - 1
        )
        export = exports[channel.devices.audited]
        device_copier = device_copier_of(channel, export.device)
        if not cast(DeviceCopier, device_copier).engine.is_current(export.base, export.generation):
            control = new_control(wire.RELEASED, 0, 0, 0)
            control.offset, control.value = export.base, export.generation
            send_control(channel, address(control))
            count -= 1
            exports[channel.devices.audited] = exports[count]
    if channel.devices.exported.size != count * sizeof(Export):
        channel.devices.exported.size = count * sizeof(Export)
        write_controls(channel)
        channel.link.wake_peer_thread()  # an idle peer would keep the mapping


def on_want(channel: Channel, control: pointer[ControlFrame]) -> cython.void:
    wanted = address(channel.devices.wanted)
    if wanted.size and cast(pointer[ControlFrame], wanted.data).attempt != control.attempt:
        wanted.size = 0  # the receiver has given up that attempt
    if wanted.size == MAX_WANTED * sizeof(ControlFrame):
        fail(channel, MALFORMED, b"too many requests for descriptors")
    elif extend(wanted, sizeof(ControlFrame)) == NULL:
        fail(channel, NO_MEMORY, b"a control frame of 32 bytes")
    else:
        memcpy(wanted.data + wanted.size - sizeof(ControlFrame), control, sizeof(ControlFrame))


def write_handles(channel: Channel) -> cython.void:
    """Answers the pending WANTs with HANDLE frames, as far as the lane has room."""
    wanted = address(channel.devices.wanted)
    while wanted.size and write_handle(channel, cast(pointer[ControlFrame], wanted.data)[0]):
        wanted.size -= sizeof(ControlFrame)
        memmove(wanted.data, wanted.data + sizeof(ControlFrame), wanted.size)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write_handle(channel: Channel, control: ControlFrame) -> bint:
    """Returns False if the WANT has to wait."""
    op = cast(pointer[Op], slot_holder(address(channel.sending.rndv_sends), control.slot))
    if op == NULL or op.send.id != control.id:
        return True
    record: pointer[DeviceAllocation] = NULL
    if op.send.map_size:
        record = source_map.record_in(
            op.send.header + op.send.header_size - op.send.map_size, control.offset
        )
    if record == NULL or record.handle_size:
        fail(channel, MALFORMED, b"a request for a descriptor that there is not")
        return True
    frame = channel.link.reserve(MESSAGES, sizeof(ControlFrame))
    if frame == NULL:
        return False
    fd: cython.int = -1
    device_copier = device_copier_of(channel, record.device_id.index)
    outcome = cast(DeviceCopier, device_copier).engine.export_descriptor(
        record.base, record.length, address(fd)
    )
    control.value = outcome.call == NULL
    if control.value:
        passed = channel.link.pass_descriptor(fd)
        close(fd)
        if not passed:
            return False
    control.kind = wire.HANDLE
    memcpy(frame, address(control), sizeof(ControlFrame))
    channel.link.commit(MESSAGES, sizeof(ControlFrame))
    channel.urgent = True
    return True


def stage(channel: Channel, op: pointer[Op], size: uint64_t) -> bint:
    """Copies the next bytes to the staging buffer. False if there is none, or it is too small."""
    layout.left_in_piece(address(op.cursor))
    device_copier = device_copier_of(channel, op.cursor.piece.device)
    if (
        device_copier == NULL
        or cast(DeviceCopier, device_copier).staging == NULL
        or size > STAGING_SIZE
    ):
        return False
    piece = cython.declare(Piece)
    layout.set_flat(address(piece), cast(DeviceCopier, device_copier).staging, size)
    piece.device = op.cursor.piece.device
    target = Cursor(address(piece), address(piece), 0)
    channel.outbound.copy(address(target), address(op.cursor), size)
    channel.outbound.failure = channel.outbound.finish()
    return True


def wait_for_own_reads() -> cython.void:
    lock(address(own_reads))
    unlock(address(own_reads))
