"""Makes a connection ready for device memory. The data path then needs no Python."""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, size_t, sizeof
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import INT64_MAX, int64_t, uint64_t, uintptr_t
from cython.cimports.pinwire._api.ops.prepare_device import DEFER, SHORTAGE_WAIT
from cython.cimports.pinwire._codec import device_alloc
from cython.cimports.pinwire._codec.packed import Packed
from cython.cimports.pinwire._codec.scatter_plan import AS_SENT, ScatterPlan
from cython.cimports.pinwire._devices import releasing
from cython.cimports.pinwire._devices.engine import Event
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._memory.device import copiers, device_arrays
from cython.cimports.pinwire._memory.device.copiers import Copier
from cython.cimports.pinwire._memory.host import pinning
from cython.cimports.pinwire._protocol import post
from cython.cimports.pinwire._protocol.channel import Channel
from cython.cimports.pinwire._protocol.op import Op, arrays_size, await_events, header_of
from cython.cimports.pinwire._protocol.progress import allocator
from cython.cimports.pinwire._protocol.rndv import source_map
from cython.cimports.pinwire._protocol.rndv.source_map import DeviceAllocation, Sources
from cython.cimports.pinwire._util.buffer import Buffer, extend_or_raise, free_buffer
from cython.cimports.posix.unistd import usleep

from pinwire._devices.names import HOST
from pinwire._memory.device import allocators, backends, placement, registry
from pinwire._util.interrupts import is_interrupt


def read_device(device: object) -> cython.int:
    if device is None:
        return AS_SENT
    backend = backends.backend_for(device)
    return 0 if backend.device == HOST else registry.register_backend(backend).number


def follow_streams(holders: list, deadline: int64_t) -> Event:
    """Waits for the work that is queued for the arrays or, for DEFER, returns events for it."""
    if deadline == DEFER:
        return device_arrays.record_events(holders)
    timeout = None if deadline == INT64_MAX else max(deadline - now(), 0) / 1e9
    device_arrays.wait_for_streams(holders, timeout)
    return None


def copier_of(channel: Channel, inbound: bint) -> Copier:
    copier = channel.inbound if inbound else channel.outbound
    if copier is not None:
        return copier
    copier = copiers.borrow(channel.settings.gdrcopy)
    if inbound and channel.inbound is None:
        channel.inbound = copier
    elif not inbound and channel.outbound is None:
        channel.outbound = copier
    return channel.inbound if inbound else channel.outbound


def records_for(channel: Channel, holders: list, in_rows: bint) -> bytes:
    """Returns the IPC records of the arrays' allocations, or b"" for a peer on another host."""
    if not channel.link.is_local:
        return b""
    records = device_arrays.records_of(holders)
    for accelerator in device_arrays.needing_staging(holders, in_rows):
        try:
            staging = copier_of(channel, False).prepare_staging(accelerator.number)
        except MemoryError:
            continue  # a full device can still stream
        allocation = accelerator.backend.find(cast(uintptr_t, staging))
        if allocation is not None and allocation.base == cast(uintptr_t, staging):
            handle = accelerator.backend.export_ipc(allocation)
            records += device_arrays.record_of(accelerator, allocation, handle, True)
    return records


def holders_of(packed: Packed) -> list:
    return [packed.first] if packed.holders is None else packed.holders


def prepare_send(channel: Channel, op: pointer[Op], packed: Packed, deadline: int64_t) -> object:
    """Returns what the send has to keep alive."""
    holders = holders_of(packed)
    events = follow_streams(holders, deadline)
    await_events(op, events)
    op.bounced = True
    if op.nbytes <= channel.settings.eager_limit:
        return events, stage_on_host(channel, op, packed)
    pieces, count = op.cursor.first, packed.pieces.size // sizeof(Piece)
    copier_of(channel, False).prepare_for(pieces, count)
    op.on_device = True
    records = records_for(channel, holders, False)
    if records:
        start = cast(pointer[DeviceAllocation], PyBytes_AS_STRING(records))
        sources = Sources(start, len(records) // sizeof(DeviceAllocation), NULL, False, NULL, 0, 0)
        if not source_map.write(address(packed.header), pieces, count, address(sources)):
            raise MemoryError(f"cannot allocate a source map of {count} arrays")
        op.send.map_size = packed.header.size - op.send.header_size
        op.send.header, op.send.header_size = packed.header.data, packed.header.size
    return events


@cython.cfunc
def stage_on_host(channel: Channel, op: pointer[Op], packed: Packed) -> bytes:
    """A small message is copied first, so that its send need not wait for the receiver."""
    staged = PyBytes_FromStringAndSize(NULL, op.nbytes + 2)
    flat: p_char = PyBytes_AS_STRING(staged)
    count: size_t = packed.pieces.size // sizeof(Piece)
    piece = cast(pointer[Piece], extend_or_raise(address(packed.pieces), sizeof(Piece)))
    layout.set_flat(piece, flat, op.nbytes)
    layout.start(address(op.cursor), piece - count)  # the pieces may have moved
    if op.event != NULL:
        copier_of(channel, False).prepare_for(op.cursor.first, count)
        op.send.staging = piece
        return staged
    copier = copiers.borrow()
    copier.prepare_for(op.cursor.first, count)
    with cython.nogil:
        copier.gather(address(op.cursor), flat, op.nbytes, op.nbytes)
    copiers.conclude(copier)
    layout.start(address(op.cursor), piece)
    return staged


def prepare_target(channel: Channel, packed: Packed, deadline: int64_t) -> Event:
    events = follow_streams(holders_of(packed), deadline)
    pieces = cast(pointer[Piece], packed.pieces.data)
    copier_of(channel, True).prepare_for(pieces, packed.pieces.size // sizeof(Piece))
    return events


def prepare_downloads(channel: Channel, plan: ScatterPlan) -> cython.int:
    """Prepares direct copies, after a peer's device arrays were streamed to the host.

    A direct copy needs a context on the sender's device. Creating one only for this costs too much,
    so only devices that are already in use are prepared.
    """
    if channel.closing:  # nothing would release the engine
        return 0
    for device_id in device_alloc.sender_devices(plan):
        backend = placement.in_use(device_id)
        if backend is not None:
            copier_of(channel, True).prepare(registry.register_backend(backend).number)
    return 0


def allocate_device(channel: Channel) -> cython.int:
    try:
        while allocate_for_one(channel):
            pass
    finally:
        allocator.end_allocating(channel)
    return 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def allocate_for_one(channel: Channel) -> bint:
    """Allocates for one receive that needs device memory. Returns False if there is none.

    Nothing that could run a finaliser is done under the lock.
    """
    op: pointer[Op] = allocator.look(channel)
    if op == NULL:
        return False
    try:
        owner, plan = cast(object, op.owner), cast(ScatterPlan, op.recv.context)
        order, device, count = op.recv.envelope.node.order, plan.device, plan.message.count
        posted_as = op.node.order  # the operation may be cancelled, and used again, meanwhile
        table: bytes = header_of(op.recv.envelope)[: arrays_size(op.recv.envelope)]
        wanted = device_alloc.wanted_entries(plan)
        direct: bint = plan.direct
    finally:
        allocator.leave(channel)
    given = Buffer(NULL, 0, 0)
    made: dict = None
    events: Event = None
    failure = None
    try:
        made, events = allocate(table, wanted, device)
        device_alloc.list_pieces(made, count, address(given))
        if direct:
            copier_of(channel, True).prepare_for(cast(pointer[Piece], given.data), count)
    except BaseException as error:
        if is_interrupt(error):
            free_buffer(address(given))
            raise
        failure = error
    if allocator.look_again(channel, posted_as, order):
        if failure is None:
            plan.made, made = made, plan.made
            plan.given, given, plan.given_for = given, plan.given, order
            plan.events, events = events, plan.events
            await_events(op, plan.events)
            allocator.resume(channel, op, True)
        else:
            plan.error, failure = failure, plan.error
            allocator.resume(channel, op, False)
    free_buffer(address(given))
    return owner is not None


@cython.cfunc
def allocate(table: bytes, wanted: bytes, device: cython.int) -> tuple:
    """Returns the new arrays, and the events that must complete before they are used."""
    requests = device_alloc.requests_in(table, wanted, device)
    try:
        made, streams = allocators.allocate(requests)
    except MemoryError:
        made = None
    if made is None:  # retry outside `except`, whose traceback holds what was allocated
        # An IPC mapping keeps device memory allocated, even after its owner has freed it.
        close_mappings(now() + SHORTAGE_WAIT)
        made, streams = allocators.allocate_in_shortage(requests)
    events: Event = None
    for backend, stream in streams:
        events = device_arrays.record_event(registry.register_backend(backend), stream, 0, events)
    return made, events


def close_mappings(deadline: int64_t) -> list:
    """Closes the idle mappings of device memory, both here and in the peers.

    Returns the channels whose peers have not closed theirs by the deadline.
    """
    channel: Channel
    request: uint64_t
    waiting = []
    for channel in allocator.registered():
        if channel.generation == fork.generation:
            with cython.nogil:
                post.unmap_idle(channel)
                request = post.ask_to_unmap(channel)
            if request:
                waiting.append((channel, request))
    with cython.nogil:
        releasing.settle()
    nap: cython.int = 50
    while True:
        waiting = [one for one in waiting if not post.has_unmapped(one[0], one[1])]
        if not waiting or now() > deadline:
            return [one[0] for one in waiting]
        with cython.nogil:
            usleep(nap)
        nap = min(2 * nap, 5000)
        PyErr_CheckSignals()


def release(channel: Channel, last: bint) -> cython.int:
    """Returns a shut channel's copiers. The process's `last` channel also frees idle memory."""
    both = channel.inbound, channel.outbound
    channel.inbound = channel.outbound = None
    for copier in both:
        if copier is not None:
            copiers.give_back(copier)
    if last:
        allocators.recycler.flush()
        copiers.drop_idle()
        pinning.expire(True)
        with cython.nogil:
            releasing.settle()
    return 0
