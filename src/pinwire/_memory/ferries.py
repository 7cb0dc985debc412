"""Copies between arrays of any layout on any devices, without the GIL.

Host bytes pass through an engine's bounce buffer, of which the device works on one half while the
processor works on the other. Copies are only started: `finish` waits for them, and gives the first
failure, after which nothing more was copied.
"""

from __future__ import annotations

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, size_t
from cython.cimports.cpython.bytes import PyBytes_AS_STRING
from cython.cimports.libc.stdint import uint64_t, uintptr_t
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
from cython.cimports.pinwire._memory import layout
from cython.cimports.pinwire._memory.ferries import (
    HALF,
    LEAST_DIRECT,
    MOST_DEVICES,
    MOST_IDLE,
    STAGING_SIZE,
    Failure,
    Home,
    has_failed,
)
from cython.cimports.pinwire._memory.layout import Cursor, Piece

from pinwire._memory import accelerators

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
            known = accelerators.by_index[device]
            ferry: Ferry = Ferry.__new__(Ferry)
            ferry.engine, ferry.device, ferry.kind = known.backend.new_engine(), device, known.kind
            ferry.identities = known.identities
            ferry.names, ferry.count = (
                PyBytes_AS_STRING(ferry.identities),
                len(ferry.identities) // 16,
            )
            if self.ferries[device] == NULL:  # another thread may have been quicker
                self.kept.append(ferry)
                self.ferries[device] = cast(p_void, ferry)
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
            device = target.piece.device
            size -= part
            if device == source.piece.device:
                if device:
                    self.touched |= cast(uint64_t, 1) << device
                    self.start(cast(Ferry, self.ferries[device]), target, source, part, WITHIN)
                else:
                    layout.copy_between(target, source, part, False)
            elif not source.piece.device and source.piece.axes == NULL:
                flat = source.piece.base + source.offset
                if not self.upload_directly(target, flat, part):
                    self.scatter(target, flat, part)
                layout.skip(source, part)
            else:
                while part:
                    step: uint64_t = min(part, cython.sizeof(between))
                    self.gather(source, between, step, part)
                    self.scatter(target, between, step)
                    part -= step

    def upload_directly(self, target: pointer[Cursor], flat: p_char, size: uint64_t) -> bint:
        if size < LEAST_DIRECT or target.piece.axes != NULL or has_failed(self.failure):
            return False
        ferry = self.enter(target.piece.device, False)
        rows = Rows(target.piece.base + target.offset, 0, flat, 0, size, 1)
        cast(Ferry, ferry).busy = True
        outcome = cast(Ferry, ferry).engine.copy(address(rows), UPLOAD)
        if outcome.meaning == NEEDS_BOUNCE:
            return False
        self.note(cast(Ferry, ferry), outcome)
        layout.skip(target, size)
        return True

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
            ferry.busy = True
            self.note(ferry, ferry.engine.copy(address(rows), direction))
        layout.skip(target, size)
        layout.skip(source, size)

    def wait(self, ferry: Ferry) -> cython.void:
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


def borrow() -> Fleet:
    """Fleets are used again, so that a steady loop pins nothing."""
    fleet: Fleet
    while idle:
        fleet = idle.pop()
        if fleet.generation == fork.generation:
            return fleet
    fleet = Fleet.__new__(Fleet)
    fleet.kept, fleet.generation = [], fork.generation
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
    backend = accelerators.by_index[failure.device].backend
    return backend.error(failure.outcome.call.decode(), failure.outcome.code)


def drop_idle() -> cython.int:
    idle.clear()
    return 0
