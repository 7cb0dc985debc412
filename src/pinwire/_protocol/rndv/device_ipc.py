"""The receiver copies from the sender's device memory, extent by extent.

An extent that can be mapped onto the target's device is copied from that mapping, or through the
sender's staging buffer. An extent with a host target is also copied from a mapping, if this process
already uses the sender's device. The sender is asked to stream the rest. `device_import` makes the
mappings, and `device_export` has the sender's bookkeeping.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_const_char, pointer, sizeof
from cython.cimports.libc.stdint import UINT64_MAX, int64_t, uint64_t
from cython.cimports.pinwire._devices.engine import MAX_HANDLE_BYTES
from cython.cimports.pinwire._linux.atomics import lock, unlock
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Cursor, Piece
from cython.cimports.pinwire._memory.device.copiers import (
    MAX_DEVICES,
    MIN_DIRECT,
    STAGING_SIZE,
    DeviceCopier,
    has_failed,
)
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import Channel, count_fallback, fail, send_control
from cython.cimports.pinwire._protocol.op import MALFORMED, OK, PEER_LOST, VIA_BOUNCE, VIA_IPC, Op
from cython.cimports.pinwire._protocol.rndv import device_export, device_import, stream
from cython.cimports.pinwire._protocol.rndv.device_ipc import (
    MAX_DOWNLOADED,
    MAX_PARTS,
    MAX_ROWS,
    IpcState,
)
from cython.cimports.pinwire._protocol.rndv.method import (
    COPYING,
    NO,
    NO_WORK,
    SEND_FAILED,
    SENT_ALL,
    SOURCE_DEVICE,
    YES,
    Method,
    RndvTransfer,
    Step,
    install,
    landed,
    send_cts,
)
from cython.cimports.pinwire._protocol.rndv.source_map import (
    MAPPABLE,
    STAGED,
    STREAMED,
    UNSHARED,
    DeviceAllocation,
    Extent,
)
from cython.cimports.pinwire._protocol.wire import ControlFrame, new_control
from cython.cimports.pinwire._transport import link
from cython.cimports.pinwire._util.debug import check


@cython.final
@cython.cclass
class DeviceIpc(Method):
    def applies(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
        if transfer.source != SOURCE_DEVICE:
            return NO
        other = transfer.next
        while other != NULL:
            if other.op.on_device:  # it has the channel's copier
                return NO
            other = other.next
        return YES if transfer.op.on_device or may_download(channel, transfer) else NO

    def start(self, channel: Channel, transfer: pointer[RndvTransfer]) -> Step:
        state_of(transfer).downloads = may_download(channel, transfer)
        transfer.op.on_device = True
        if not channel.devices.knows_peer:
            channel.devices.knows_peer = True
            channel.link.read_socket()  # which finds out whether the peer is this process
        return Method.start(self, channel, transfer)

    def next_work(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
        state = state_of(transfer)
        awaits_handle: bint = state.imports.mapped == state.imports.answered < state.imports.asked
        return NO_WORK if transfer.streaming or state.asked or awaits_handle else COPYING

    def step(self, channel: Channel, transfer: pointer[RndvTransfer]) -> Step:
        """Starts copies and reports their size, or asks the sender to stage or stream bytes."""
        if not channel.link.is_self:
            return landed(take_steps(channel, transfer))
        size: uint64_t = 0
        lock(address(device_export.own_reads))
        if channel.link.is_rndv_open(transfer.envelope.slot, transfer.envelope.id):
            size = take_steps(channel, transfer)
            channel.inbound.failure = channel.inbound.finish()
        unlock(address(device_export.own_reads))
        return landed(size)

    def on_control(
        self, channel: Channel, transfer: pointer[RndvTransfer], control: pointer[ControlFrame]
    ) -> Step:
        state = state_of(transfer)
        if state.asked and cast(uint64_t, control.value) != state.asked:
            fail(channel, MALFORMED, b"another size than was asked for in staging")
        elif state.asked:
            state.staged, state.asked = state.asked, 0
        return landed(0)

    def confirm(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
        op = transfer.op
        op.path = VIA_IPC if state_of(transfer).by_ipc > op.nbytes // 2 else VIA_BOUNCE
        # If the exporter has gone, the bytes copied from its memory cannot be trusted.
        return PEER_LOST if channel.link.peer_state() >= link.CLOSED else OK

    def abort(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.void:
        device_import.release(transfer)

    def check_cts(
        self, channel: Channel, op: pointer[Op], cts: pointer[ControlFrame]
    ) -> p_const_char:
        if not channel.remote and not op.on_device:
            return b"a CTS for a method that does not suit the memory"
        channel.devices.may_be_mapped = not channel.remote
        return Method.check_cts(self, channel, op, cts)

    def sends(self, cts: pointer[ControlFrame]) -> bint:
        """A CTS with a size asks for that many bytes in the staging buffer."""
        return cts.value != 0

    def send(self, channel: Channel, op: pointer[Op], chunks: cython.int) -> cython.int:
        if not device_export.stage(channel, op, op.send.cts.value):
            fail(channel, MALFORMED, b"a request to stage what cannot be")
            return SENT_ALL
        if has_failed(channel.outbound.failure):
            return SEND_FAILED
        reply = new_control(wire.PUSHED, op.send.slot, op.send.id, op.send.cts.attempt)
        reply.value = op.send.cts.value
        send_control(channel, address(reply))
        op.send.cts.offset += op.send.cts.value
        return SENT_ALL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def state_of(transfer: pointer[RndvTransfer]) -> pointer[IpcState]:
    check(sizeof(IpcState) <= sizeof(transfer.scratch), "a method's state fits its room")
    return cast(pointer[IpcState], transfer.scratch)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def may_download(channel: Channel, transfer: pointer[RndvTransfer]) -> bint:
    """Whether this side is ready to copy from the sender's device to the host, in long runs."""
    op, peer_map = transfer.op, address(transfer.peer_map)
    if channel.inbound is None:
        return False
    runs: uint64_t = 0
    nbytes: uint64_t = 0
    left, piece = op.nbytes, op.cursor.first
    while left:
        if piece.nbytes and not piece.device:
            runs += layout.count_runs(piece, piece.nbytes)
            nbytes += piece.nbytes
        left -= piece.nbytes
        piece += 1
    if not runs or nbytes // runs < MIN_DIRECT:
        return False
    left, piece = op.nbytes, peer_map.pieces
    while left:
        extent = peer_map.extents[piece - peer_map.pieces]
        if extent.reach == MAPPABLE:
            return device_for(channel, NULL, peer_map.records + extent.source) != 0
        left -= piece.nbytes
        piece += 1
    return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def take_steps(channel: Channel, transfer: pointer[RndvTransfer]) -> uint64_t:
    state, target, source = (
        state_of(transfer),
        address(transfer.op.cursor),
        address(transfer.remote),
    )
    piece = cython.declare(Piece)
    lowest: int64_t = 0
    size, left = state.staged, transfer.op.nbytes - transfer.moved
    if size:
        layout.set_flat(address(piece), state.staging, size)
        piece.device = target.piece.device
        copy_from(channel, transfer, piece, 0, size)
        channel.inbound.failure = channel.inbound.finish()  # before the sender fills it again
        state.staged = 0
        return size
    if state.imports.wanted.size:
        device_import.fetch(channel, transfer)
    for _ in range(MAX_PARTS):
        if size == left or state.imports.wanted.size:
            break
        reach = reach_at(channel, transfer, target, source)
        number = extent_at(transfer, source).source
        if reach != MAPPABLE and size:
            break
        base: p_char = NULL
        device: cython.int = 0
        if reach != STREAMED:
            device = device_for(channel, target.piece, transfer.peer_map.records + number)
            base = device_import.map_extent(channel, transfer, source, device)
        if state.imports.wanted.size:
            fetch_descriptors(channel, transfer, left - size)
            break
        if reach == STREAMED:
            ask_for(channel, transfer, reach, UINT64_MAX)
            break
        if base == NULL:
            continue
        if reach == STAGED:
            state.staging = base
            ask_for(
                channel,
                transfer,
                reach,
                min(transfer.peer_map.records[number].length, cast(uint64_t, STAGING_SIZE)),
            )
            break
        piece = source.piece[0]
        piece.base, piece.device = base + cast(uint64_t, piece.base), device
        part: uint64_t = min(layout.left_in_piece(target), layout.left_in_piece(source))
        on_host: bint = not target.piece.device
        if on_host:
            part = min(part, cast(uint64_t, MAX_DOWNLOADED))
        if on_host or not layout.are_alike_and_dense(target.piece, address(piece), address(lowest)):
            part = min(part, min(piece.run, target.piece.run, part) * MAX_ROWS)
        copy_from(channel, transfer, piece, source.offset, part)
        size += part
        if on_host and size >= MAX_DOWNLOADED:
            break
    return size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def copy_from(
    channel: Channel,
    transfer: pointer[RndvTransfer],
    piece: Piece,
    offset: uint64_t,
    size: uint64_t,
) -> cython.void:
    source = Cursor(address(piece), address(piece), offset)
    channel.inbound.copy(address(transfer.op.cursor), address(source), size)
    layout.skip(address(transfer.remote), size)
    state_of(transfer).by_ipc += size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def extent_at(transfer: pointer[RndvTransfer], source: pointer[Cursor]) -> pointer[Extent]:
    return transfer.peer_map.extents[source.piece - transfer.peer_map.pieces]


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def device_for(
    channel: Channel, target: pointer[Piece], record: pointer[DeviceAllocation]
) -> cython.int:
    """Returns the device that copies: the target's or, for a host target, the sender's, or 0."""
    if target != NULL and target.device:
        return target.device
    device: cython.int
    for device in range(1, MAX_DEVICES):
        device_copier = channel.inbound.device_copiers[device]
        if device_copier != NULL and cast(DeviceCopier, device_copier).is_on(
            address(record.device_id)
        ):
            return device if cast(DeviceCopier, device_copier).engine.pins_host else 0
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def reach_at(
    channel: Channel,
    transfer: pointer[RndvTransfer],
    target: pointer[Cursor],
    source: pointer[Cursor],
) -> cython.int:
    layout.left_in_piece(target)
    layout.left_in_piece(source)
    extent = extent_at(transfer, source)
    downloads: bint = state_of(transfer).downloads and extent.reach == MAPPABLE
    if extent.reach < MAPPABLE or not (target.piece.device or downloads):
        return STREAMED
    record: pointer[DeviceAllocation] = transfer.peer_map.records + extent.source
    device = device_for(channel, target.piece, record)
    device_copier = channel.inbound.device_copiers[device]
    if not device or record.handle_size > MAX_HANDLE_BYTES:
        return STREAMED
    if record.device_id.kind != cast(DeviceCopier, device_copier).kind:
        return STREAMED
    if channel.link.is_self and cast(cython.int, record.device_id.index) != device:
        return STREAMED  # only a mapping gives one device access to another's memory
    # A launcher may hide all but one device from each process. Hidden ones may still be mappable.
    bit: uint64_t = cast(uint64_t, 1) << record.device_id.index % MAX_DEVICES
    failed_before: bint = channel.devices.unmappable & bit != 0
    if cast(DeviceCopier, device_copier).engine.maps_hidden and not failed_before:
        return extent.reach
    seen = cast(DeviceCopier, device_copier).sees(address(record.device_id))
    if seen and not failed_before:
        return extent.reach
    record.handle_size = UNSHARED
    count_fallback(channel, wire.IPC_FAILED if seen else wire.IPC_UNSEEN, True)
    return STREAMED


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def ask_for(
    channel: Channel, transfer: pointer[RndvTransfer], reach: cython.int, most: uint64_t
) -> cython.void:
    """Asks the sender to stage or stream the following bytes that have the same `reach`."""
    target, source = transfer.op.cursor, transfer.remote
    device, number = target.piece.device, extent_at(transfer, address(source)).source
    most = min(most, transfer.op.nbytes - transfer.moved)
    size: uint64_t = 0
    while size < most and reach_at(channel, transfer, address(target), address(source)) == reach:
        same: bint = (
            target.piece.device == device and extent_at(transfer, address(source)).source == number
        )
        if reach == STAGED and not same:
            break
        part: uint64_t = min(
            layout.left_in_piece(address(target)), layout.left_in_piece(address(source))
        )
        part = min(part, most - size)
        layout.skip(address(target), part)
        layout.skip(address(source), part)
        size += part
    if reach == STAGED:
        state_of(transfer).asked = size
        send_cts(channel, transfer, wire.DEVICE_IPC, size)
    else:
        transfer.remote = source
        stream.request(channel, transfer, wire.STREAM, size, wire.NO_FALLBACK)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def fetch_descriptors(
    channel: Channel, transfer: pointer[RndvTransfer], left: uint64_t
) -> cython.void:
    """Starts to fetch every descriptor that the last `left` bytes need."""
    target, source = transfer.op.cursor, transfer.remote
    while left:
        reach = reach_at(channel, transfer, address(target), address(source))
        if reach == MAPPABLE:
            record = transfer.peer_map.records + extent_at(transfer, address(source)).source
            if not record.handle_size:
                device = device_for(channel, target.piece, record)
                device_import.map_extent(channel, transfer, address(source), device)
        part: uint64_t = min(
            layout.left_in_piece(address(target)), layout.left_in_piece(address(source)), left
        )
        layout.skip(address(target), part)
        layout.skip(address(source), part)
        left -= part
    device_import.fetch(channel, transfer)


install(DeviceIpc(), wire.DEVICE_IPC, VIA_IPC)
