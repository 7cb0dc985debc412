"""Receives from a peer's device memory, stretch by stretch.

What can be mapped onto the target's device is copied from there, or from the sender's staging
buffer. So is what goes to the host, if this process uses the sender's device anyway. The sender is
asked to stream the rest.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_int, p_void, pointer, sizeof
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
from cython.cimports.pinwire._linux.atomics import Mutex, barrier, lock, unlock
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Cursor, Piece
from cython.cimports.pinwire._memory.cache import mappings
from cython.cimports.pinwire._memory.cache.mappings import Key, Mapping, Opener
from cython.cimports.pinwire._memory.device.copiers import (
    MAX_DEVICES,
    MIN_DIRECT,
    STAGING_SIZE,
    DeviceCopier,
)
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import (
    AWAITED,
    MALFORMED,
    Channel,
    count_fallback,
    fail,
    new_control,
    send_control,
)
from cython.cimports.pinwire._protocol.rndv.device_ipc import (
    MAX_DOWNLOADED,
    MAX_MAPPINGS,
    MAX_PARTS,
    MAX_ROWS,
)
from cython.cimports.pinwire._protocol.rndv.source_map import (
    MAPPABLE,
    STAGED,
    STREAMED,
    UNSHARED,
    DeviceAllocation,
    Extent,
)
from cython.cimports.pinwire._protocol.wire import ControlFrame
from cython.cimports.pinwire._util.buffer import empty_buffer, extend, free_buffer

# A peer in this process is read in place, so no mapping keeps its memory after it has given up.
own_reads = cython.declare(Mutex)


def may_download(channel: Channel) -> bint:
    """Whether this side is ready to copy from the sender's device to the host, in long runs."""
    op, peer_map = channel.transfer.op, address(channel.transfer.peer_map)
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


def begin(channel: Channel, downloads: bint) -> cython.void:
    route = address(channel.transfer.route)
    route.taken, route.descriptor, route.downloads = True, -1, downloads
    route.by_ipc = route.asked = route.staged = 0
    if not channel.heard:
        channel.heard = True
        channel.link.read_socket()  # which finds out whether the peer is this process


def step(channel: Channel) -> uint64_t:
    """Returns the bytes that it has started to copy. It may instead ask the sender for some."""
    envelope = channel.transfer.op.envelope
    if not channel.link.is_self:
        return take_steps(channel)
    size: uint64_t = 0
    lock(address(own_reads))
    if channel.link.is_rndv_open(envelope.slot, envelope.id):
        size = take_steps(channel)
        channel.inbound.failure = channel.inbound.finish()
    unlock(address(own_reads))
    return size


def wait_for_own_reads() -> cython.void:
    lock(address(own_reads))
    unlock(address(own_reads))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def take_steps(channel: Channel) -> uint64_t:
    transfer = address(channel.transfer)
    route, target, source = (
        address(transfer.route),
        address(transfer.op.cursor),
        address(transfer.remote),
    )
    piece = cython.declare(Piece)
    lowest: int64_t = 0
    size, left = route.staged, transfer.op.nbytes - transfer.moved
    if size:
        layout.set_flat(address(piece), route.staging, size)
        piece.device = target.piece.device
        copy_from(channel, piece, 0, size)
        channel.inbound.failure = channel.inbound.finish()  # before the sender fills it again
        route.staged = 0
        return size
    for _ in range(MAX_PARTS):
        if size == left:
            break
        reach = reach_at(channel, target, source)
        number = extent_at(channel, source).source
        if reach != MAPPABLE and size:
            break
        base: p_char = NULL
        device: cython.int = 0
        if reach != STREAMED:
            device = device_for(channel, target.piece, transfer.peer_map.records + number)
            base = map_record(channel, number, device)
        if route.descriptor == AWAITED:
            break
        if reach == STREAMED:
            send_cts(channel, reach, UINT64_MAX)
            break
        if base == NULL:
            continue  # the record now counts as unshared
        if reach == STAGED:
            route.staging = base
            send_cts(
                channel,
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
        copy_from(channel, piece, source.offset, part)
        size += part
        if on_host and size >= MAX_DOWNLOADED:
            break
    return size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def copy_from(channel: Channel, piece: Piece, offset: uint64_t, size: uint64_t) -> cython.void:
    transfer = address(channel.transfer)
    source = Cursor(address(piece), address(piece), offset)
    channel.inbound.copy(address(transfer.op.cursor), address(source), size)
    layout.skip(address(transfer.remote), size)
    transfer.route.by_ipc += size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def extent_at(channel: Channel, source: pointer[Cursor]) -> pointer[Extent]:
    return channel.transfer.peer_map.extents[source.piece - channel.transfer.peer_map.pieces]


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def device_for(
    channel: Channel, target: pointer[Piece], record: pointer[DeviceAllocation]
) -> cython.int:
    """The device that copies: the target's or, for the host, the sender's. 0 if there is none."""
    if target != NULL and target.device:
        return target.device
    device: cython.int
    for device in range(1, MAX_DEVICES):
        device_copier = channel.inbound.device_copiers[device]
        if device_copier != NULL and cast(DeviceCopier, device_copier).is_on(address(record.home)):
            return device if cast(DeviceCopier, device_copier).engine.pins_host else 0
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def reach_at(channel: Channel, target: pointer[Cursor], source: pointer[Cursor]) -> cython.int:
    layout.left_in_piece(target)
    layout.left_in_piece(source)
    extent = extent_at(channel, source)
    downloads: bint = channel.transfer.route.downloads and extent.reach == MAPPABLE
    if extent.reach < MAPPABLE or not (target.piece.device or downloads):
        return STREAMED
    record: pointer[DeviceAllocation] = channel.transfer.peer_map.records + extent.source
    device = device_for(channel, target.piece, record)
    device_copier = channel.inbound.device_copiers[device]
    if not device or record.handle_size > MAX_HANDLE_BYTES:
        return STREAMED
    if record.home.kind != cast(DeviceCopier, device_copier).kind:
        return STREAMED
    if channel.link.is_self and cast(cython.int, record.home.index) != device:
        return STREAMED  # only a mapping gives one device access to another's memory
    # A launcher may show each process its own device alone, and the others can still be mapped.
    failed_before: bint = channel.unmappable >> record.home.index % MAX_DEVICES & 1
    if cast(DeviceCopier, device_copier).engine.maps_hidden and not failed_before:
        return extent.reach
    if cast(DeviceCopier, device_copier).sees(address(record.home)):
        return extent.reach
    record.handle_size = UNSHARED
    count_fallback(channel, wire.IPC_UNSEEN, True)
    return STREAMED


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def send_cts(channel: Channel, reach: cython.int, most: uint64_t) -> cython.void:
    """Asks for the bytes from here on that all go the same way."""
    transfer = address(channel.transfer)
    target, source = transfer.op.cursor, transfer.remote
    device, number = target.piece.device, extent_at(channel, address(source)).source
    most = min(most, transfer.op.nbytes - transfer.moved)
    size: uint64_t = 0
    while size < most and reach_at(channel, address(target), address(source)) == reach:
        same: bint = (
            target.piece.device == device and extent_at(channel, address(source)).source == number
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
        transfer.method, transfer.route.asked = wire.STAGE, size
    else:
        transfer.method, transfer.end, transfer.remote = wire.STREAM, transfer.moved + size, source
    transfer.attempt += 1
    envelope = transfer.op.envelope
    control = new_control(wire.CTS, envelope.slot, envelope.id, transfer.attempt)
    control.method, control.offset, control.value = transfer.method, transfer.moved, size
    send_control(channel, address(control))


def on_staged(channel: Channel, control: pointer[ControlFrame]) -> cython.void:
    route = address(channel.transfer.route)
    if cast(uint64_t, control.value) != route.asked:
        fail(channel, MALFORMED, b"another size than was asked for in staging")
        return
    route.staged, route.asked = route.asked, 0
    channel.transfer.method = wire.MAPPED


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def map_record(channel: Channel, number: uint32_t, device: cython.int) -> p_char:
    """NULL if its descriptor is now awaited, or if it cannot be mapped."""
    transfer = address(channel.transfer)
    route, envelope = address(transfer.route), transfer.op.envelope
    record: pointer[DeviceAllocation] = transfer.peer_map.records + number
    if channel.link.is_self:
        return cast(p_char, record.base)
    key = cython.declare(Key)
    key.device, key.handle_size = device, record.handle_size
    key.base, key.length, key.generation = record.base, record.length, record.generation
    memcpy(key.handle, record.handle, MAX_HANDLE_BYTES)
    if not key.handle_size:
        memcpy(key.handle, address(route.descriptor), sizeof(cython.int))
    engine = cast(p_void, cast(DeviceCopier, channel.inbound.device_copiers[key.device]).engine)
    opener = Opener(open_allocation, close_allocation, engine)
    if channel.device_cache == NULL:
        channel.device_cache = mappings.new_cache(MAX_MAPPINGS * channel.keeps_mappings, UINT64_MAX)
    held = cast(pointer[pointer[Mapping]], extend(address(route.mappings), sizeof(p_void)))
    error: cython.int = errno.ENOMEM
    misses: uint64_t = 0
    if held != NULL:
        held[0] = NULL
        if channel.device_cache != NULL:
            misses = channel.device_cache.stats.misses
            error = mappings.acquire(channel.device_cache, address(key), address(opener), held)
    drop_descriptor(channel)
    control = new_control(wire.OPENED, record.home.index, 0, 0)
    if not error:
        if channel.device_cache.stats.misses != misses and channel.keeps_mappings:
            control.offset, control.value = record.base, record.generation
            send_control(channel, address(control))
        return held[0].address
    if error == errno.EAGAIN:
        channel.device_cache.stats.misses = misses  # it is counted when the descriptor is here
        transfer.attempt += 1
        transfer.method, route.descriptor = wire.STAGE, AWAITED
        control = new_control(wire.WANT, envelope.slot, envelope.id, transfer.attempt)
        control.offset = number
        send_control(channel, address(control))
    else:
        record.handle_size = UNSHARED
        hidden: bint = not cast(DeviceCopier, channel.inbound.device_copiers[device]).sees(
            address(record.home)
        )
        count_fallback(channel, wire.IPC_UNSEEN if hidden else wire.IPC_FAILED, True)
        if hidden and error == errno.EIO and channel.link.is_rndv_open(envelope.slot, envelope.id):
            channel.unmappable |= cast(uint64_t, 1) << record.home.index % MAX_DEVICES
    return NULL


def on_handle(channel: Channel, frame: p_char, size: uint32_t) -> bint:
    """False if the frame must stay in the lane."""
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
    transfer = address(channel.transfer)
    if (
        transfer.route.taken
        and transfer.route.descriptor == AWAITED
        and control.attempt == transfer.attempt
    ):
        transfer.method, transfer.route.descriptor = wire.MAPPED, max(fd, -1)
        if fd < 0:
            number = extent_at(channel, address(transfer.remote)).source
            transfer.peer_map.records[number].handle_size = UNSHARED
            count_fallback(channel, wire.IPC_FAILED, True)
    elif fd >= 0:
        fork.close_tracked(fd)
    # At the descriptor limit it is still in the socket, where it would pass for a later one.
    return fd >= 0 or fd == -errno.ENOENT


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def drop_descriptor(channel: Channel) -> cython.void:
    if channel.transfer.route.descriptor >= 0:
        fork.close_tracked(channel.transfer.route.descriptor)
    channel.transfer.route.descriptor = -1


def on_released(channel: Channel, control: pointer[ControlFrame]) -> cython.void:
    if channel.device_cache != NULL:
        for device in range(cast(cython.int, MAX_DEVICES)):
            if channel.inbound.device_copiers[device] != NULL:
                mappings.forget(channel.device_cache, device, control.offset, control.value)


def stop(channel: Channel) -> cython.void:
    """The copies have finished."""
    route = address(channel.transfer.route)
    held = cast(pointer[pointer[Mapping]], route.mappings.data)
    for index in range(route.mappings.size // sizeof(p_void)):
        if held[index] != NULL:
            mappings.release(held[index])
    empty_buffer(address(route.mappings))
    drop_descriptor(channel)
    route.taken, route.asked = False, 0


def end(channel: Channel) -> cython.void:
    free_buffer(address(channel.transfer.route.mappings))
    if channel.device_cache != NULL:
        channel.device_stats = channel.device_cache.stats
        channel.device_stats.entries = channel.device_stats.bytes = 0
        mappings.close_cache(channel.device_cache)
        channel.device_cache = NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def open_allocation(engine: p_void, key: pointer[Key], place: pointer[p_char]) -> cython.int:
    fd: cython.int = -1 if key.handle_size else cast(p_int, key.handle)[0]
    if fd < 0 and not key.handle_size:
        return errno.EAGAIN
    outcome = cast(Engine, engine).open(key.handle, key.handle_size, fd, key.length, place)
    if outcome.call == NULL:
        return 0
    if outcome.meaning == IS_MAPPED:
        return mappings.ALREADY_MAPPED
    return errno.ENOMEM if outcome.meaning == NO_DEVICE_MEMORY else errno.EIO


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def close_allocation(engine: p_void, key: pointer[Key], place: p_char) -> cython.void:
    cast(Engine, engine).close(place, key.length, key.handle_size == 0)
