"""The receiver's mappings of the sender's device memory. `device_export` is the other side.

An allocation without an IPC handle needs a descriptor from the sender. A transfer lists all those
that it lacks, and keeps up to MAX_WANTED requests out at a time, since each answer is an open file.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.pinwire._devices import releasing
from cython.cimports.pinwire._devices.engine import MAX_HANDLE_BYTES
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import barrier
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._memory.array.layout import Cursor
from cython.cimports.pinwire._memory.cache import mappings
from cython.cimports.pinwire._memory.cache.mappings import Key, Mapping
from cython.cimports.pinwire._memory.device import peer_memory
from cython.cimports.pinwire._memory.device.copiers import MAX_DEVICES, DeviceCopier
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import Channel, count_fallback, fail, send_control
from cython.cimports.pinwire._protocol.op import MALFORMED
from cython.cimports.pinwire._protocol.rndv import transfers
from cython.cimports.pinwire._protocol.rndv.device_import import (
    HANDLE_POSTPONED,
    HANDLE_REFUSED,
    HANDLE_TAKEN,
    MAX_MAPPINGS,
    SLOW_FAILURE,
    DeviceImports,
    Imported,
    Wanted,
)
from cython.cimports.pinwire._protocol.rndv.method import RndvTransfer, next_control
from cython.cimports.pinwire._protocol.rndv.source_map import UNSHARED, DeviceAllocation
from cython.cimports.pinwire._protocol.wire import MAX_WANTED, ControlFrame, new_control
from cython.cimports.pinwire._util.buffer import extend, free_buffer


def map_extent(
    channel: Channel, transfer: pointer[RndvTransfer], source: pointer[Cursor], device: cython.int
) -> p_char:
    """Maps the allocations of the cursor's extent, and returns the address of the first.

    Returns NULL if descriptors have to be fetched, if the extent's record now counts as unshared,
    or if the caller is to try again.
    """
    peer_map, imports = address(transfer.peer_map), imports_of(transfer)
    extent: uint64_t = source.piece - peer_map.pieces
    first, span = peer_map.extents[extent].source, peer_map.spans[extent]
    records: pointer[DeviceAllocation] = peer_map.records + first
    if channel.link.is_self:
        return cast(p_char, records.base)
    if not imports.imported.size:
        size: uint64_t = peer_map.record_count * sizeof(Imported)
        if extend(address(imports.imported), size) == NULL:
            give_up(channel, records)
            return NULL
        memset(imports.imported.data, 0, size)
    base = map_record(channel, transfer, first, device)
    is_whole: bint = base != NULL
    is_scattered: bint = False
    for number in range(1, span):
        chunk = map_record(channel, transfer, first + number, device)
        is_whole &= chunk != NULL
        distance: uint64_t = cast(uint64_t, chunk) - cast(uint64_t, base)
        is_scattered |= distance != records[number].base - records.base
        if records[number].handle_size == UNSHARED:
            records.handle_size = UNSHARED
    if not (is_whole and is_scattered):
        return base if is_whole else NULL
    # The segment has moved since some of these chunks were mapped, or it has no addresses here.
    imported: pointer[Imported] = cast(pointer[Imported], imports.imported.data) + first
    if imported.was_scattered:
        give_up(channel, records)
    imported.was_scattered = True
    for number in range(span):
        imported[number].address = NULL
    return NULL


def fetch(channel: Channel, transfer: pointer[RndvTransfer]) -> cython.void:
    """Maps the allocations whose descriptors have come, and asks for more."""
    imports = imports_of(transfer)
    wanted = cast(pointer[Wanted], imports.wanted.data)
    imported = cast(pointer[Imported], imports.imported.data)
    while imports.mapped < imports.answered:
        one = wanted[imports.mapped]
        imports.mapped += 1
        imported[one.record].wanted_on &= ~(cast(uint64_t, 1) << one.device)
        if one.fd < 0:
            give_up(channel, transfer.peer_map.records + one.record)
        else:
            open_record(channel, transfer, one.record, one.device, one.fd)
            fork.close_tracked(one.fd)
    count: uint64_t = imports.wanted.size // sizeof(Wanted)
    if imports.mapped == count:
        imports.wanted.size = imports.asked = imports.answered = imports.mapped = count = 0
    elif not imports.asked:
        next_control(channel, transfer, wire.WANT)  # all the requests of a list are one attempt
    while imports.asked < min(count, imports.mapped + cast(uint64_t, MAX_WANTED)):
        envelope = transfer.envelope
        control = new_control(wire.WANT, envelope.slot, envelope.id, transfer.attempt)
        control.offset = wanted[imports.asked].record
        send_control(channel, address(control))
        imports.asked += 1


def release(transfer: pointer[RndvTransfer]) -> cython.void:
    """Lets go of a transfer's mappings and descriptors. Its copies have finished."""
    imports = imports_of(transfer)
    held = cast(pointer[pointer[Mapping]], imports.held.data)
    for index in range(imports.held.size // sizeof(p_void)):
        mappings.release(held[index])
    wanted = cast(pointer[Wanted], imports.wanted.data)
    for index in range(imports.mapped, imports.answered):
        if wanted[index].fd >= 0:
            fork.close_tracked(wanted[index].fd)
    imports.asked = imports.answered = imports.mapped = 0
    free_buffer(address(imports.held))
    free_buffer(address(imports.imported))
    free_buffer(address(imports.wanted))


def on_handle(channel: Channel, frame: p_char, size: uint32_t) -> cython.int:
    control = cython.declare(ControlFrame)
    fd: cython.int = -errno.EPROTO
    if size == sizeof(ControlFrame):
        memcpy(address(control), frame, sizeof(ControlFrame))
        barrier()
        fd = channel.link.next_descriptor() if control.value else -errno.ENOENT
    if fd == -errno.EPROTO:
        fail(channel, MALFORMED, b"a handle without its descriptor")
        return HANDLE_TAKEN
    transfer = transfers.find(channel, control.attempt)
    imports: pointer[DeviceImports] = NULL
    if transfer != NULL and transfer.method == wire.DEVICE_IPC:
        imports = imports_of(transfer)
    if fd < 0 and fd != -errno.ENOENT:
        # At the descriptor limit the descriptor stays in the socket. The frame must stay too, or a
        # later frame would take that descriptor for its own.
        holds_some: bint = imports != NULL and imports.mapped < imports.answered
        return HANDLE_POSTPONED if holds_some else HANDLE_REFUSED
    if fd >= 0:
        channel.link.take_descriptor()
    if imports != NULL and imports.answered < imports.asked:
        wanted: pointer[Wanted] = cast(pointer[Wanted], imports.wanted.data) + imports.answered
        if wanted.record == control.offset:
            wanted.fd = max(fd, -1)
            imports.answered += 1
            return HANDLE_TAKEN
        fail(channel, MALFORMED, b"a handle out of order")
    if fd >= 0:
        fork.close_tracked(fd)
    return HANDLE_TAKEN


def on_released(channel: Channel, control: pointer[ControlFrame]) -> cython.void:
    if channel.devices.device_cache != NULL:
        for device in range(cast(cython.int, MAX_DEVICES)):
            if channel.inbound.device_copiers[device] != NULL:
                mappings.forget(channel.devices.device_cache, device, control.offset, control.value)


def on_unmap(channel: Channel, control: pointer[ControlFrame]) -> cython.void:
    """Closes the idle mappings. Those that a transfer holds are of memory that is still in use."""
    if channel.devices.device_cache != NULL:
        mappings.evict_idle(channel.devices.device_cache)
    channel.devices.unmap_owed, channel.devices.unmap_ticket = control.offset, releasing.ticket()


def answer_unmap(channel: Channel) -> cython.void:
    """Answers once the driver has closed the mappings. Until then the sender keeps waking us."""
    if releasing.has_reached(channel.devices.unmap_ticket):
        control = new_control(wire.UNMAPPED, 0, 0, 0)
        control.offset, channel.devices.unmap_owed = channel.devices.unmap_owed, 0
        send_control(channel, address(control))


def end(channel: Channel) -> cython.void:
    if channel.devices.device_cache != NULL:
        channel.counters.device_stats = channel.devices.device_cache.stats
        channel.counters.device_stats.entries = channel.counters.device_stats.bytes = 0
        mappings.close_cache(channel.devices.device_cache)
        channel.devices.device_cache = NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def imports_of(transfer: pointer[RndvTransfer]) -> pointer[DeviceImports]:
    return cast(pointer[DeviceImports], transfer.scratch)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def give_up(channel: Channel, record: pointer[DeviceAllocation]) -> cython.void:
    record.handle_size = UNSHARED
    count_fallback(channel, wire.IPC_FAILED, True)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def map_record(
    channel: Channel, transfer: pointer[RndvTransfer], number: uint32_t, device: cython.int
) -> p_char:
    """Returns an allocation's mapping, or NULL if it is unshared or waits for its descriptor."""
    imports, record = imports_of(transfer), transfer.peer_map.records + number
    imported: pointer[Imported] = cast(pointer[Imported], imports.imported.data) + number
    if imported.address != NULL and imported.device == device:
        return imported.address
    if record.handle_size == UNSHARED or imported.wanted_on >> device & 1:
        return NULL
    error = open_record(channel, transfer, number, device, -1)
    if error == errno.EAGAIN:
        wanted = cast(pointer[Wanted], extend(address(imports.wanted), sizeof(Wanted)))
        if wanted == NULL:
            give_up(channel, record)
        else:
            wanted[0] = Wanted(number, device, -1)
            imported.wanted_on |= cast(uint64_t, 1) << device
    return NULL if error else imported.address


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def open_record(
    channel: Channel,
    transfer: pointer[RndvTransfer],
    number: uint32_t,
    device: cython.int,
    fd: cython.int,
) -> cython.int:
    """Returns 0 or an errno. After any but EAGAIN, the record counts as unshared."""
    imports, envelope = imports_of(transfer), transfer.envelope
    record: pointer[DeviceAllocation] = transfer.peer_map.records + number
    device_copier = channel.inbound.device_copiers[device]
    if channel.devices.device_cache == NULL:
        channel.devices.device_cache = mappings.new_cache(MAX_MAPPINGS, channel.settings.max_mapped)
    cache = channel.devices.device_cache
    if cache == NULL or extend(address(imports.held), sizeof(p_void)) == NULL:
        give_up(channel, record)
        return errno.ENOMEM
    key = cython.declare(Key)
    key.device, key.handle_size = device, record.handle_size
    key.base, key.length, key.generation = record.base, record.length, record.generation
    memcpy(key.handle, record.handle, MAX_HANDLE_BYTES)
    held = cast(pointer[pointer[Mapping]], imports.held.data + imports.held.size) - 1
    misses: uint64_t = cache.stats.misses
    began: int64_t = now()
    error = peer_memory.acquire(
        cache, address(key), cast(DeviceCopier, device_copier).engine, fd, held
    )
    if not error:
        imported: pointer[Imported] = cast(pointer[Imported], imports.imported.data) + number
        imported.address, imported.device = held[0].address, device
        if cache.stats.misses != misses and channel.settings.max_mapped:
            control = new_control(wire.OPENED, record.device_id.index, 0, 0)
            control.offset, control.value = record.base, record.generation
            send_control(channel, address(control))
        return 0
    imports.held.size -= sizeof(p_void)
    if error == errno.EAGAIN:
        cache.stats.misses = misses  # it is counted when the descriptor has come
        return error
    record.handle_size = UNSHARED
    hidden: bint = not cast(DeviceCopier, device_copier).sees(address(record.device_id))
    count_fallback(channel, wire.IPC_UNSEEN if hidden else wire.IPC_FAILED, True)
    # ROCm tries for 10 s if it cannot reach the sender, as from another network namespace.
    will_recur: bint = hidden or now() - began > SLOW_FAILURE
    is_refusal: bint = error in (errno.EIO, errno.ENOMEM)  # ROCm gives either
    if will_recur and is_refusal and channel.link.is_rndv_open(envelope.slot, envelope.id):
        channel.devices.unmappable |= cast(uint64_t, 1) << record.device_id.index % MAX_DEVICES
    return error
