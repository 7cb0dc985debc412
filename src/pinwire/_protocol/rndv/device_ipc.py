"""The receiver copies from the sender's device memory, extent by extent.

An extent that can be mapped onto the target's device is copied from that mapping, or through the
sender's staging buffer. An extent with a host target is also copied from a mapping, if this process
already uses the sender's device. The sender is asked to stream the rest. `device_export` has the
sender's bookkeeping.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_const_char, p_int, p_void, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import UINT64_MAX, int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._devices.engine import (
    IS_MAPPED,
    MAX_HANDLE_BYTES,
    NO_DEVICE_MEMORY,
    Engine,
)
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import barrier, lock, unlock
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Cursor, Piece
from cython.cimports.pinwire._memory.cache import mappings
from cython.cimports.pinwire._memory.cache.mappings import Key, Mapping, Opener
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
from cython.cimports.pinwire._protocol.rndv import device_export, stream, transfers
from cython.cimports.pinwire._protocol.rndv.device_ipc import (
    AWAITED,
    MAX_DOWNLOADED,
    MAX_MAPPINGS,
    MAX_PARTS,
    MAX_ROWS,
    SLOW_FAILURE,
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
    Step,
    Transfer,
    install,
    landed,
    next_control,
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
from cython.cimports.pinwire._util.buffer import extend, free_buffer
from cython.cimports.pinwire._util.debug import check


@cython.final
@cython.cclass
class DeviceIpc(Method):
    def applies(self, channel: Channel, transfer: pointer[Transfer]) -> cython.int:
        if transfer.source != SOURCE_DEVICE:
            return NO
        other = transfer.next
        while other != NULL:
            if other.op.on_device:  # it has the channel's copier
                return NO
            other = other.next
        return YES if transfer.op.on_device or may_download(channel, transfer) else NO

    def start(self, channel: Channel, transfer: pointer[Transfer]) -> Step:
        state = state_of(transfer)
        state.descriptor, state.downloads = -1, may_download(channel, transfer)
        transfer.op.on_device = True
        if not channel.devices.knows_peer:
            channel.devices.knows_peer = True
            channel.link.read_socket()  # which finds out whether the peer is this process
        return Method.start(self, channel, transfer)

    def next_work(self, channel: Channel, transfer: pointer[Transfer]) -> cython.int:
        state = state_of(transfer)
        return (
            NO_WORK if transfer.streaming or state.asked or state.descriptor == AWAITED else COPYING
        )

    def step(self, channel: Channel, transfer: pointer[Transfer]) -> Step:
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
        self, channel: Channel, transfer: pointer[Transfer], control: pointer[ControlFrame]
    ) -> Step:
        state = state_of(transfer)
        if state.asked and cast(uint64_t, control.value) != state.asked:
            fail(channel, MALFORMED, b"another size than was asked for in staging")
        elif state.asked:
            state.staged, state.asked = state.asked, 0
        return landed(0)

    def confirm(self, channel: Channel, transfer: pointer[Transfer]) -> cython.int:
        op = transfer.op
        op.path = VIA_IPC if state_of(transfer).by_ipc > op.nbytes // 2 else VIA_BOUNCE
        # If the exporter has gone, the bytes copied from its memory cannot be trusted.
        return PEER_LOST if channel.link.peer_state() >= link.CLOSED else OK

    def abort(self, channel: Channel, transfer: pointer[Transfer]) -> cython.void:
        state = state_of(transfer)
        held = cast(pointer[pointer[Mapping]], state.mappings.data)
        for index in range(state.mappings.size // sizeof(p_void)):
            if held[index] != NULL:
                mappings.release(held[index])
        free_buffer(address(state.mappings))
        drop_descriptor(transfer)

    def check_cts(
        self, channel: Channel, op: pointer[Op], cts: pointer[ControlFrame]
    ) -> p_const_char:
        if not channel.remote and not op.on_device:
            return b"a CTS for a method that does not suit the memory"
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


def on_handle(channel: Channel, frame: p_char, size: uint32_t) -> bint:
    """Handles a HANDLE frame. Returns False if the frame must stay in the lane."""
    control = cython.declare(ControlFrame)
    fd: cython.int = -errno.EPROTO
    if size == sizeof(ControlFrame):
        memcpy(address(control), frame, sizeof(ControlFrame))
        barrier()
        fd = channel.link.next_descriptor() if control.value else -errno.ENOENT
    if fd == -errno.EPROTO:
        fail(channel, MALFORMED, b"a handle without its descriptor")
        return True
    if fd >= 0:
        channel.link.take_descriptor()
    transfer = transfers.find(channel, control.attempt)
    if (
        transfer != NULL
        and transfer.method == wire.DEVICE_IPC
        and state_of(transfer).descriptor == AWAITED
    ):
        state_of(transfer).descriptor = max(fd, -1)
        if fd < 0:
            number = extent_at(transfer, address(transfer.remote)).source
            transfer.peer_map.records[number].handle_size = UNSHARED
            count_fallback(channel, wire.IPC_FAILED, True)
    elif fd >= 0:
        fork.close_tracked(fd)
    # At the descriptor limit the descriptor stays in the socket. The frame must stay too, or a
    # later frame would take that descriptor for its own.
    return fd >= 0 or fd == -errno.ENOENT


def on_released(channel: Channel, control: pointer[ControlFrame]) -> cython.void:
    if channel.devices.device_cache != NULL:
        for device in range(cast(cython.int, MAX_DEVICES)):
            if channel.inbound.device_copiers[device] != NULL:
                mappings.forget(channel.devices.device_cache, device, control.offset, control.value)


def end(channel: Channel) -> cython.void:
    if channel.devices.device_cache != NULL:
        channel.counters.device_stats = channel.devices.device_cache.stats
        channel.counters.device_stats.entries = channel.counters.device_stats.bytes = 0
        mappings.close_cache(channel.devices.device_cache)
        channel.devices.device_cache = NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def state_of(transfer: pointer[Transfer]) -> pointer[IpcState]:
    check(sizeof(IpcState) <= sizeof(transfer.scratch), "a method's state fits its room")
    return cast(pointer[IpcState], transfer.scratch)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def may_download(channel: Channel, transfer: pointer[Transfer]) -> bint:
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
def take_steps(channel: Channel, transfer: pointer[Transfer]) -> uint64_t:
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
    for _ in range(MAX_PARTS):
        if size == left:
            break
        reach = reach_at(channel, transfer, target, source)
        number = extent_at(transfer, source).source
        if reach != MAPPABLE and size:
            break
        base: p_char = NULL
        device: cython.int = 0
        if reach != STREAMED:
            device = device_for(channel, target.piece, transfer.peer_map.records + number)
            base = map_record(channel, transfer, number, device)
        if state.descriptor == AWAITED:
            break
        if reach == STREAMED:
            ask_for(channel, transfer, reach, UINT64_MAX)
            break
        if base == NULL:
            continue  # the record now counts as unshared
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
    channel: Channel, transfer: pointer[Transfer], piece: Piece, offset: uint64_t, size: uint64_t
) -> cython.void:
    source = Cursor(address(piece), address(piece), offset)
    channel.inbound.copy(address(transfer.op.cursor), address(source), size)
    layout.skip(address(transfer.remote), size)
    state_of(transfer).by_ipc += size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def extent_at(transfer: pointer[Transfer], source: pointer[Cursor]) -> pointer[Extent]:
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
    channel: Channel, transfer: pointer[Transfer], target: pointer[Cursor], source: pointer[Cursor]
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
    channel: Channel, transfer: pointer[Transfer], reach: cython.int, most: uint64_t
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
def map_record(
    channel: Channel, transfer: pointer[Transfer], number: uint32_t, device: cython.int
) -> p_char:
    """Maps an allocation. Returns NULL if that fails, or if its descriptor had to be requested."""
    state, envelope = state_of(transfer), transfer.envelope
    record: pointer[DeviceAllocation] = transfer.peer_map.records + number
    if channel.link.is_self:
        return cast(p_char, record.base)
    key = cython.declare(Key)
    key.device, key.handle_size = device, record.handle_size
    key.base, key.length, key.generation = record.base, record.length, record.generation
    memcpy(key.handle, record.handle, MAX_HANDLE_BYTES)
    if not key.handle_size:
        memcpy(key.handle, address(state.descriptor), sizeof(cython.int))
    engine = cast(p_void, cast(DeviceCopier, channel.inbound.device_copiers[key.device]).engine)
    opener = Opener(open_allocation, close_allocation, engine)
    if channel.devices.device_cache == NULL:
        channel.devices.device_cache = mappings.new_cache(
            MAX_MAPPINGS * channel.settings.keeps_mappings, UINT64_MAX
        )
    held = cast(pointer[pointer[Mapping]], extend(address(state.mappings), sizeof(p_void)))
    error: cython.int = errno.ENOMEM
    misses: uint64_t = 0
    began: int64_t = now()
    if held != NULL:
        held[0] = NULL
        if channel.devices.device_cache != NULL:
            misses = channel.devices.device_cache.stats.misses
            error = mappings.acquire(
                channel.devices.device_cache, address(key), address(opener), held
            )
    drop_descriptor(transfer)
    control = new_control(wire.OPENED, record.device_id.index, 0, 0)
    if not error:
        if channel.devices.device_cache.stats.misses != misses and channel.settings.keeps_mappings:
            control.offset, control.value = record.base, record.generation
            send_control(channel, address(control))
        return held[0].address
    if error == errno.EAGAIN:
        # The miss is counted on the retry, when the descriptor has arrived.
        channel.devices.device_cache.stats.misses = misses
        state.descriptor = AWAITED
        control = next_control(channel, transfer, wire.WANT)
        control.offset = number
        send_control(channel, address(control))
    else:
        record.handle_size = UNSHARED
        hidden: bint = not cast(DeviceCopier, channel.inbound.device_copiers[device]).sees(
            address(record.device_id)
        )
        count_fallback(channel, wire.IPC_UNSEEN if hidden else wire.IPC_FAILED, True)
        # ROCm tries for 10 s if it cannot reach the sender, as from another network namespace.
        will_recur: bint = hidden or now() - began > SLOW_FAILURE
        is_refusal: bint = error in (errno.EIO, errno.ENOMEM)  # ROCm gives either
        if will_recur and is_refusal and channel.link.is_rndv_open(envelope.slot, envelope.id):
            channel.devices.unmappable |= cast(uint64_t, 1) << record.device_id.index % MAX_DEVICES
    return NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def drop_descriptor(transfer: pointer[Transfer]) -> cython.void:
    if state_of(transfer).descriptor >= 0:
        fork.close_tracked(state_of(transfer).descriptor)
    state_of(transfer).descriptor = -1


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def open_allocation(engine: p_void, key: pointer[Key], addr: pointer[p_char]) -> cython.int:
    fd: cython.int = -1 if key.handle_size else cast(p_int, key.handle)[0]
    if fd < 0 and not key.handle_size:
        return errno.EAGAIN
    outcome = cast(Engine, engine).open(key.handle, key.handle_size, fd, key.length, addr)
    if outcome.call == NULL:
        return 0
    if outcome.meaning == IS_MAPPED:
        return mappings.ALREADY_MAPPED
    return errno.ENOMEM if outcome.meaning == NO_DEVICE_MEMORY else errno.EIO


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def close_allocation(engine: p_void, key: pointer[Key], addr: p_char) -> cython.void:
    cast(Engine, engine).close(addr, key.length, key.handle_size == 0)


install(DeviceIpc(), wire.DEVICE_IPC, VIA_IPC)
