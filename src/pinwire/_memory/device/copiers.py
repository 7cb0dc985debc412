"""Copies between arrays of any layout on any devices, without the GIL.

Host bytes pass through an engine's bounce buffer, of which the device works on one half while the
processor works on the other. Copies are only started: `finish` waits for them, and gives the first
failure, after which nothing more was copied.
"""

from __future__ import annotations

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, size_t
from cython.cimports.cpython.bytes import PyBytes_AS_STRING
from cython.cimports.libc.stdint import int64_t, uint64_t, uintptr_t
from cython.cimports.libc.string import memcmp, memcpy
from cython.cimports.pinwire._devices.engine import (
    DOWNLOAD,
    NEEDS_BOUNCE,
    UPLOAD,
    WITHIN,
    Outcome,
    Rows,
)
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Cursor, Piece
from cython.cimports.pinwire._memory.device.copiers import (
    HALF,
    LEAST_DIRECT,
    MOST_DEVICES,
    MOST_IDLE,
    STAGING_SIZE,
    Failure,
    Home,
    has_failed,
)
from cython.cimports.pinwire._memory.host import pinning
from cython.cimports.pinwire._memory.host.pinning import LARGEST_PIN, Pin
from cython.cimports.pinwire._util.buffer import empty_buffer, extend, free_buffer

from pinwire._memory.device import registry

idle = cython.declare(list, [])


@cython.final
@cython.cclass
class Ferry:
    """One device's engine, and the state of its bounce buffer."""

    def sees(self, home: pointer[Home]) -> bint:
        nameless: bint = not memcmp(home.identity, b"\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0", 16)
        if home.kind != self.kind or nameless:
            return False
        for number in range(self.count):
            if not memcmp(self.names + 16 * number, home.identity, 16):
                return True
        return False

    def is_on(self, home: pointer[Home]) -> bint:
        return self.sees(home) and not memcmp(self.names + 16 * self.number, home.identity, 16)

    def read(self, flat: p_char, size: uint64_t) -> uint64_t:
        size = min(size, self.filled - self.used)
        memcpy(flat, self.engine.bounce + self.half + self.used, size)
        self.used += size
        return size


@cython.final
@cython.cclass
class Fleet:
    """A ferry for each device that it has been prepared for. One thread at a time copies."""

    def prepare(self, device: cython.int) -> Ferry:
        if self.ferries[device] == NULL:
            known = registry.by_index[device]
            ferry: Ferry = Ferry.__new__(Ferry)
            ferry.engine, ferry.device, ferry.kind = known.backend.new_engine(), device, known.kind
            ferry.identities, ferry.number = known.identities, known.backend.device.number
            ferry.names, ferry.count = (
                PyBytes_AS_STRING(ferry.identities),
                len(ferry.identities) // 16,
            )
            if self.ferries[device] == NULL:  # another thread may have been quicker
                self.kept.append(ferry)
                self.ferries[device] = cast(p_void, ferry)
                if self.stores:
                    ferry.engine.prepare_stores()
        return cast(Ferry, self.ferries[device])

    def prepare_for(self, pieces: pointer[Piece], count: size_t) -> cython.int:
        for number in range(count):
            if pieces[number].device and self.ferries[pieces[number].device] == NULL:
                self.prepare(pieces[number].device)
        return 0

    def prepare_staging(self, device: cython.int) -> p_char:
        """Device memory that a peer can map, for what it cannot."""
        ferry = self.prepare(device)
        if ferry.staging == NULL:
            place, owner = ferry.engine.backend.allocate(STAGING_SIZE)
            if ferry.staging == NULL:
                ferry.staging_owner, ferry.staging = owner, cast(p_char, cast(uintptr_t, place))
        return ferry.staging

    def gather(
        self, cursor: pointer[Cursor], flat: p_char, size: uint64_t, left: uint64_t
    ) -> cython.void:
        """It reads ahead: until `finish`, the next calls ask for the rest of `left` bytes."""
        while size:
            part: uint64_t = min(size, layout.left_in_piece(cursor))
            if not cursor.piece.device:
                layout.copy(cursor, flat, part, layout.GATHER)
            else:
                ferry = self.enter(cursor.piece.device, True)
                if cast(Ferry, ferry).used == cast(Ferry, ferry).filled:
                    self.refill(cast(Ferry, ferry), cursor, left)
                part = cast(Ferry, ferry).read(flat, part)
                layout.skip(cursor, part)
            flat += part
            size -= part
            left -= part

    def refill(self, ferry: Ferry, cursor: pointer[Cursor], left: uint64_t) -> cython.void:
        if not ferry.coming:
            ferry.ahead, ferry.ahead_left = cursor[0], left
            self.fetch(ferry)
        self.wait(ferry)
        ferry.half, ferry.used, ferry.filled = HALF - ferry.half, 0, ferry.coming
        self.fetch(ferry)

    def fetch(self, ferry: Ferry) -> cython.void:
        """Starts to fill the other half with this device's next bytes."""
        room = cython.declare(Piece)
        target = cython.declare(Cursor)
        layout.set_flat(address(room), ferry.engine.bounce + (HALF - ferry.half), HALF)
        layout.start(address(target), address(room))
        ferry.coming = 0
        while ferry.ahead_left and ferry.coming < HALF:
            part: uint64_t = min(ferry.ahead_left, layout.left_in_piece(address(ferry.ahead)))
            if ferry.ahead.piece.device == ferry.device:
                part = min(part, HALF - ferry.coming)
                self.start(ferry, address(target), address(ferry.ahead), part, DOWNLOAD)
                ferry.coming += part
            else:
                layout.skip(address(ferry.ahead), part)
            ferry.ahead_left -= part
        self.flush(ferry)

    def scatter(self, cursor: pointer[Cursor], flat: p_char, size: uint64_t) -> cython.void:
        while size:
            part: uint64_t = min(size, layout.left_in_piece(cursor))
            if cursor.piece.device:
                part = self.load(
                    cast(Ferry, self.enter(cursor.piece.device, False)), cursor, flat, part
                )
            else:
                layout.copy(cursor, flat, part, layout.SCATTER)
            flat += part
            size -= part

    def load(self, ferry: Ferry, cursor: pointer[Cursor], flat: p_char, size: uint64_t) -> uint64_t:
        """Takes as much as the half in hand has room for."""
        if ferry.used == HALF:
            self.wait(ferry)  # for the other half
            self.start_pending(ferry)
            self.flush(ferry)
            ferry.half, ferry.used = HALF - ferry.half, 0
        if (
            ferry.pending != cursor.piece
            or ferry.pending_offset + ferry.pending_size != cursor.offset
        ):
            self.start_pending(ferry)
            ferry.pending, ferry.pending_offset = cursor.piece, cursor.offset
        size = min(size, HALF - ferry.used)
        memcpy(ferry.engine.bounce + ferry.half + ferry.used, flat, size)
        ferry.used += size
        ferry.pending_size += size
        layout.skip(cursor, size)
        return size

    def start_pending(self, ferry: Ferry) -> cython.void:
        loaded = cython.declare(Piece)
        source = cython.declare(Cursor)
        size = ferry.pending_size
        layout.set_flat(address(loaded), ferry.engine.bounce + ferry.half + ferry.used - size, size)
        layout.start(address(source), address(loaded))
        target = Cursor(ferry.pending, ferry.pending, ferry.pending_offset)
        self.start(ferry, address(target), address(source), size, UPLOAD)
        ferry.pending_offset += size
        ferry.pending_size = 0

    def copy(self, target: pointer[Cursor], source: pointer[Cursor], size: uint64_t) -> cython.void:
        """The pieces, and the memory on both sides, stay as they are until `finish`."""
        between = cython.declare(cython.char[16384])
        while size:
            part: uint64_t = min(size, layout.left_in_piece(target), layout.left_in_piece(source))
            to, origin = target.piece.device, source.piece.device
            size -= part
            if to == origin:
                self.copy_within(target, source, part)
                continue
            if not origin:
                part = self.copy_directly(target, source, part, UPLOAD)
            elif not to:
                part = self.copy_directly(source, target, part, DOWNLOAD)
            if part and not origin and source.piece.axes == NULL:
                self.scatter(target, source.piece.base + source.offset, part)
                layout.skip(source, part)
                continue
            while part:
                step: uint64_t = min(part, cython.sizeof(between))
                self.gather(source, between, step, part)
                self.scatter(target, between, step)
                part -= step

    def copy_within(
        self, target: pointer[Cursor], source: pointer[Cursor], size: uint64_t
    ) -> cython.void:
        """Within the host or one device, and within one piece on each side."""
        device = target.piece.device
        lowest: int64_t = 0
        if not device:
            layout.copy_between(target, source, size, False)
            return
        self.touched |= cast(uint64_t, 1) << device
        if size == target.piece.nbytes and layout.are_alike_and_dense(
            target.piece, source.piece, address(lowest)
        ):
            rows = Rows(target.piece.base + lowest, 0, source.piece.base + lowest, 0, size, 1)
            self.queue(cast(Ferry, self.ferries[device]), address(rows), WITHIN)
            layout.skip(target, size)
            layout.skip(source, size)
        else:
            self.start(cast(Ferry, self.ferries[device]), target, source, size, WITHIN)

    def copy_directly(
        self, device: pointer[Cursor], host: pointer[Cursor], size: uint64_t, direction: cython.int
    ) -> uint64_t:
        """Leaves the bounce buffer out for a large run. Returns how many bytes still need it."""
        is_small: bint = min(device.piece.nbytes, host.piece.nbytes) < LEAST_DIRECT
        if is_small or device.piece.axes != NULL or host.piece.axes != NULL:
            return size
        ferry = self.enter(device.piece.device, direction == DOWNLOAD)
        if direction == DOWNLOAD and not cast(Ferry, ferry).engine.pins_host:
            return size
        while size and not has_failed(self.failure):
            part = size
            near = self.pinned(cast(Ferry, ferry), host, address(part))
            rows = Rows(device.piece.base + device.offset, 0, near, 0, part, 1)
            if direction == DOWNLOAD:
                rows.target, rows.source = rows.source, rows.target
            cast(Ferry, ferry).busy = True
            outcome = cast(Ferry, ferry).engine.copy(address(rows), direction)
            if outcome.meaning == NEEDS_BOUNCE:
                break
            self.note(cast(Ferry, ferry), outcome)
            layout.skip(device, part)
            layout.skip(host, part)
            size -= part
        return size

    def pinned(self, ferry: Ferry, host: pointer[Cursor], size: pointer[uint64_t]) -> p_char:
        """Where the device finds the next bytes: pinned, if they are shared. It may cut `size`."""
        place: p_char = host.piece.base + host.offset
        if not ferry.engine.pins_host:
            return place
        first: uint64_t = host.offset // LARGEST_PIN * LARGEST_PIN
        length: uint64_t = min(host.piece.nbytes - first, cast(uint64_t, LARGEST_PIN))
        pin = pinning.acquire(ferry.engine, host.piece.base + first, length)
        if pin == NULL:
            return place
        size[0] = min(size[0], first + length - host.offset)
        held: p_char = NULL
        if pin.alias != NULL:
            held = extend(address(self.pins), cython.sizeof(p_void))
        if held == NULL:
            pinning.release(pin)
            return place
        cast(pointer[pointer[Pin]], held)[0] = pin
        return pin.alias + (cast(uint64_t, place) - pin.entry.range.start)

    def copy_piece(self, target: pointer[Piece], source: pointer[Piece]) -> cython.void:
        writer, reader = Cursor(target, target, 0), Cursor(source, source, 0)
        self.copy(address(writer), address(reader), source.nbytes)

    def finish(self) -> Failure:
        device: cython.int
        for device in range(MOST_DEVICES):
            if self.touched >> device & 1:
                self.settle(cast(Ferry, self.ferries[device]))
        failure = self.failure
        self.touched, self.failure.outcome.call = 0, NULL
        for index in range(self.pins.size // cython.sizeof(p_void)):
            pinning.release(cast(pointer[pointer[Pin]], self.pins.data)[index])
        empty_buffer(address(self.pins))
        return failure

    def enter(self, device: cython.int, downloading: bint) -> p_void:
        ferry = self.ferries[device]
        self.touched |= cast(uint64_t, 1) << device
        if cast(Ferry, ferry).downloading != downloading:
            self.settle(cast(Ferry, ferry))
            cast(Ferry, ferry).downloading = downloading
        return ferry

    def start(
        self,
        ferry: Ferry,
        target: pointer[Cursor],
        source: pointer[Cursor],
        size: uint64_t,
        direction: cython.int,
    ) -> cython.void:
        rows = cython.declare(Rows)
        while size and not has_failed(self.failure):
            size -= layout.pair_rows(target, source, size, address(rows))
            self.queue(ferry, address(rows), direction)
        layout.skip(target, size)
        layout.skip(source, size)

    def queue(self, ferry: Ferry, rows: pointer[Rows], direction: cython.int) -> cython.void:
        """Joins runs that lie end to end on both sides, as the tensors of a model often do."""
        held = address(ferry.held)
        if (
            held.run
            and held.count == rows.count == 1
            and direction == ferry.held_direction
            and held.target + held.run == rows.target
            and held.source + held.run == rows.source
        ):
            held.run += rows.run
        else:
            self.queue_held(ferry)
            held[0], ferry.held_direction = rows[0], direction

    def queue_held(self, ferry: Ferry) -> cython.void:
        held = address(ferry.held)
        may_store: bint = self.stores and ferry.held_direction == UPLOAD and held.count == 1
        if held.run and may_store and not has_failed(self.failure):
            ferry.busy = True
            if ferry.engine.store(held.target, held.source, held.run):
                held.run = 0
        if held.run and not has_failed(self.failure):
            ferry.busy = True
            self.note(ferry, ferry.engine.copy(held, ferry.held_direction))
        held.run = 0

    def flush(self, ferry: Ferry) -> cython.void:
        """Has the device start now, while the processor works on the other half."""
        self.queue_held(ferry)
        self.note(ferry, ferry.engine.flush())

    def wait(self, ferry: Ferry) -> cython.void:
        self.queue_held(ferry)
        if ferry.busy:
            ferry.busy = False
            self.note(ferry, ferry.engine.finish())

    def settle(self, ferry: Ferry) -> cython.void:
        self.start_pending(ferry)
        self.wait(ferry)
        ferry.used = ferry.filled = ferry.coming = 0

    def note(self, ferry: Ferry, outcome: Outcome) -> cython.void:
        if outcome.call != NULL and not has_failed(self.failure):
            self.failure = Failure(outcome, ferry.device)

    def __dealloc__(self) -> None:
        free_buffer(address(self.pins))


def borrow(stores: bint = False) -> Fleet:
    """Fleets are used again, so that a steady loop pins nothing."""
    fleet: Fleet = None
    while idle and (fleet is None or fleet.generation != fork.generation):
        fleet = idle.pop()
    if fleet is None or fleet.generation != fork.generation:
        fleet = Fleet.__new__(Fleet)
        fleet.kept, fleet.generation = [], fork.generation
    fleet.stores = stores
    if stores:
        for ferry in fleet.kept:
            cast(Ferry, ferry).engine.prepare_stores()
    return fleet


def give_back(fleet: Fleet) -> cython.int:
    ferry: Ferry
    for ferry in fleet.kept:
        ferry.staging, ferry.staging_owner = NULL, None  # the last peer may still have it mapped
    if len(idle) < MOST_IDLE:
        idle.append(fleet)
    return 0


def conclude(fleet: Fleet) -> cython.int:
    """Waits for a borrowed fleet's copies, gives it back, and raises their failure."""
    failure = cython.declare(Failure)
    with cython.nogil:
        failure = fleet.finish()
    give_back(fleet)
    if has_failed(failure):
        raise error_of(failure)
    return 0


def error_of(failure: Failure) -> object:
    backend = registry.by_index[failure.device].backend
    return backend.error(failure.outcome.call.decode(), failure.outcome.code)


def drop_idle() -> cython.int:
    idle.clear()
    return 0
