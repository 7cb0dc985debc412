"""Copies between arrays of any layout on any devices, without the GIL.

Host bytes pass through an engine's bounce buffer: the device works on one half while the CPU works
on the other. Copies are asynchronous. `finish` waits for them and returns the first failure, after
which no further copy was started.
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
    MAX_DEVICES,
    MAX_IDLE,
    MIN_DIRECT,
    STAGING_SIZE,
    DeviceId,
    Failure,
    has_failed,
)
from cython.cimports.pinwire._memory.host import pinning
from cython.cimports.pinwire._memory.host.pinning import MAX_PIN_SIZE, Pin
from cython.cimports.pinwire._util.buffer import empty_buffer, extend, free_buffer

from pinwire._memory.device import registry

idle = cython.declare(list, [])


@cython.final
@cython.cclass
class DeviceCopier:
    """One device's engine, and the state of its bounce buffer."""

    def sees(self, device_id: pointer[DeviceId]) -> bint:
        nameless: bint = not memcmp(device_id.identity, b"\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0", 16)
        if device_id.kind != self.kind or nameless:
            return False
        for number in range(self.count):
            if not memcmp(self.names + 16 * number, device_id.identity, 16):
                return True
        return False

    def is_on(self, device_id: pointer[DeviceId]) -> bint:
        return self.sees(device_id) and not memcmp(
            self.names + 16 * self.number, device_id.identity, 16
        )

    def read(self, flat: p_char, size: uint64_t) -> uint64_t:
        size = min(size, self.filled - self.used)
        memcpy(flat, self.engine.bounce + self.half + self.used, size)
        self.used += size
        return size


@cython.final
@cython.cclass
class Copier:
    """Holds a device copier for each prepared device. Only one thread may copy at a time."""

    def prepare(self, device: cython.int) -> DeviceCopier:
        if self.device_copiers[device] == NULL:
            known = registry.by_index[device]
            device_copier: DeviceCopier = DeviceCopier.__new__(DeviceCopier)
            device_copier.engine, device_copier.device, device_copier.kind = (
                known.backend.new_engine(),
                device,
                known.kind,
            )
            device_copier.identities, device_copier.number = (
                known.identities,
                known.backend.device.number,
            )
            device_copier.names, device_copier.count = (
                PyBytes_AS_STRING(device_copier.identities),
                len(device_copier.identities) // 16,
            )
            if self.device_copiers[device] == NULL:  # another thread may have been quicker
                self.kept.append(device_copier)
                self.device_copiers[device] = cast(p_void, device_copier)
                if self.stores:
                    device_copier.engine.prepare_stores()
        return cast(DeviceCopier, self.device_copiers[device])

    def prepare_for(self, pieces: pointer[Piece], count: size_t) -> cython.int:
        for number in range(count):
            if pieces[number].device and self.device_copiers[pieces[number].device] == NULL:
                self.prepare(pieces[number].device)
        return 0

    def prepare_staging(self, device: cython.int) -> p_char:
        """Returns a staging buffer on the device, which a peer maps when it cannot map an array."""
        device_copier = self.prepare(device)
        if device_copier.staging == NULL:
            addr, owner = device_copier.engine.backend.allocate(STAGING_SIZE)
            if device_copier.staging == NULL:
                device_copier.staging_owner, device_copier.staging = (
                    owner,
                    cast(p_char, cast(uintptr_t, addr)),
                )
        return device_copier.staging

    def gather(
        self, cursor: pointer[Cursor], flat: p_char, size: uint64_t, left: uint64_t
    ) -> cython.void:
        """Copies the next `size` bytes to `flat`, and reads ahead up to `left` bytes in all.

        Until `finish`, later calls must ask for the rest of those `left` bytes, in order.
        """
        while size:
            part: uint64_t = min(size, layout.left_in_piece(cursor))
            if not cursor.piece.device:
                layout.copy(cursor, flat, part, layout.GATHER)
            else:
                device_copier = self.enter(cursor.piece.device, True)
                if (
                    cast(DeviceCopier, device_copier).used
                    == cast(DeviceCopier, device_copier).filled
                ):
                    self.refill(cast(DeviceCopier, device_copier), cursor, left)
                part = cast(DeviceCopier, device_copier).read(flat, part)
                layout.skip(cursor, part)
            flat += part
            size -= part
            left -= part

    def refill(
        self, device_copier: DeviceCopier, cursor: pointer[Cursor], left: uint64_t
    ) -> cython.void:
        if not device_copier.coming:
            device_copier.ahead, device_copier.ahead_left = cursor[0], left
            self.fetch(device_copier)
        self.wait(device_copier)
        device_copier.half, device_copier.used, device_copier.filled = (
            HALF - device_copier.half,
            0,
            device_copier.coming,
        )
        self.fetch(device_copier)

    def fetch(self, device_copier: DeviceCopier) -> cython.void:
        """Starts to fill the other half with this device's next bytes."""
        room = cython.declare(Piece)
        target = cython.declare(Cursor)
        layout.set_flat(
            address(room), device_copier.engine.bounce + (HALF - device_copier.half), HALF
        )
        layout.start(address(target), address(room))
        device_copier.coming = 0
        while device_copier.ahead_left and device_copier.coming < HALF:
            part: uint64_t = min(
                device_copier.ahead_left, layout.left_in_piece(address(device_copier.ahead))
            )
            if device_copier.ahead.piece.device == device_copier.device:
                part = min(part, HALF - device_copier.coming)
                self.start(
                    device_copier, address(target), address(device_copier.ahead), part, DOWNLOAD
                )
                device_copier.coming += part
            else:
                layout.skip(address(device_copier.ahead), part)
            device_copier.ahead_left -= part
        self.flush(device_copier)

    def scatter(self, cursor: pointer[Cursor], flat: p_char, size: uint64_t) -> cython.void:
        while size:
            part: uint64_t = min(size, layout.left_in_piece(cursor))
            if cursor.piece.device:
                part = self.load(
                    cast(DeviceCopier, self.enter(cursor.piece.device, False)), cursor, flat, part
                )
            else:
                layout.copy(cursor, flat, part, layout.SCATTER)
            flat += part
            size -= part

    def load(
        self, device_copier: DeviceCopier, cursor: pointer[Cursor], flat: p_char, size: uint64_t
    ) -> uint64_t:
        """Copies as much as fits into the current bounce half, and returns how many bytes."""
        if device_copier.used == HALF:
            self.wait(device_copier)  # until the other half has been uploaded
            self.start_pending(device_copier)
            self.flush(device_copier)
            device_copier.half, device_copier.used = HALF - device_copier.half, 0
        if (
            device_copier.pending != cursor.piece
            or device_copier.pending_offset + device_copier.pending_size != cursor.offset
        ):
            self.start_pending(device_copier)
            device_copier.pending, device_copier.pending_offset = cursor.piece, cursor.offset
        size = min(size, HALF - device_copier.used)
        memcpy(device_copier.engine.bounce + device_copier.half + device_copier.used, flat, size)
        device_copier.used += size
        device_copier.pending_size += size
        layout.skip(cursor, size)
        return size

    def start_pending(self, device_copier: DeviceCopier) -> cython.void:
        loaded = cython.declare(Piece)
        source = cython.declare(Cursor)
        size = device_copier.pending_size
        layout.set_flat(
            address(loaded),
            device_copier.engine.bounce + device_copier.half + device_copier.used - size,
            size,
        )
        layout.start(address(source), address(loaded))
        target = Cursor(device_copier.pending, device_copier.pending, device_copier.pending_offset)
        self.start(device_copier, address(target), address(source), size, UPLOAD)
        device_copier.pending_offset += size
        device_copier.pending_size = 0

    def copy(self, target: pointer[Cursor], source: pointer[Cursor], size: uint64_t) -> cython.void:
        """Starts a copy. The pieces and the memory on both sides must not change until `finish`."""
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
        """Copies within the host or within one device. Neither side may cross a piece's end."""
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
            self.queue(cast(DeviceCopier, self.device_copiers[device]), address(rows), WITHIN)
            layout.skip(target, size)
            layout.skip(source, size)
        else:
            self.start(
                cast(DeviceCopier, self.device_copiers[device]), target, source, size, WITHIN
            )

    def copy_directly(
        self, device: pointer[Cursor], host: pointer[Cursor], size: uint64_t, direction: cython.int
    ) -> uint64_t:
        """Copies a large contiguous run without the bounce buffer. Returns the bytes not copied."""
        is_small: bint = min(device.piece.nbytes, host.piece.nbytes) < MIN_DIRECT
        if is_small or device.piece.axes != NULL or host.piece.axes != NULL:
            return size
        device_copier = self.enter(device.piece.device, direction == DOWNLOAD)
        if direction == DOWNLOAD and not cast(DeviceCopier, device_copier).engine.pins_host:
            return size
        while size and not has_failed(self.failure):
            part = size
            near = self.pinned(cast(DeviceCopier, device_copier), host, address(part))
            rows = Rows(device.piece.base + device.offset, 0, near, 0, part, 1)
            if direction == DOWNLOAD:
                rows.target, rows.source = rows.source, rows.target
            cast(DeviceCopier, device_copier).busy = True
            outcome = cast(DeviceCopier, device_copier).engine.copy(address(rows), direction)
            if outcome.meaning == NEEDS_BOUNCE:
                break
            self.note(cast(DeviceCopier, device_copier), outcome)
            layout.skip(device, part)
            layout.skip(host, part)
            size -= part
        return size

    def pinned(
        self, device_copier: DeviceCopier, host: pointer[Cursor], size: pointer[uint64_t]
    ) -> p_char:
        """Returns the host address for the device to use: a pinned alias, for shared memory.

        It reduces `size` if the pin ends sooner.
        """
        addr: p_char = host.piece.base + host.offset
        if not device_copier.engine.pins_host:
            return addr
        first: uint64_t = host.offset // MAX_PIN_SIZE * MAX_PIN_SIZE
        length: uint64_t = min(host.piece.nbytes - first, cast(uint64_t, MAX_PIN_SIZE))
        pin = pinning.acquire(device_copier.engine, host.piece.base + first, length)
        if pin == NULL:
            return addr
        size[0] = min(size[0], first + length - host.offset)
        held: p_char = NULL
        if pin.alias != NULL:
            held = extend(address(self.pins), cython.sizeof(p_void))
        if held == NULL:
            pinning.release(pin)
            return addr
        cast(pointer[pointer[Pin]], held)[0] = pin
        return pin.alias + (cast(uint64_t, addr) - pin.entry.range.start)

    def copy_piece(self, target: pointer[Piece], source: pointer[Piece]) -> cython.void:
        writer, reader = Cursor(target, target, 0), Cursor(source, source, 0)
        self.copy(address(writer), address(reader), source.nbytes)

    def finish(self) -> Failure:
        device: cython.int
        for device in range(MAX_DEVICES):
            if self.touched >> device & 1:
                self.settle(cast(DeviceCopier, self.device_copiers[device]))
        failure = self.failure
        self.touched, self.failure.outcome.call = 0, NULL
        for index in range(self.pins.size // cython.sizeof(p_void)):
            pinning.release(cast(pointer[pointer[Pin]], self.pins.data)[index])
        empty_buffer(address(self.pins))
        return failure

    def enter(self, device: cython.int, downloading: bint) -> p_void:
        device_copier = self.device_copiers[device]
        self.touched |= cast(uint64_t, 1) << device
        if cast(DeviceCopier, device_copier).downloading != downloading:
            self.settle(cast(DeviceCopier, device_copier))
            cast(DeviceCopier, device_copier).downloading = downloading
        return device_copier

    def start(
        self,
        device_copier: DeviceCopier,
        target: pointer[Cursor],
        source: pointer[Cursor],
        size: uint64_t,
        direction: cython.int,
    ) -> cython.void:
        rows = cython.declare(Rows)
        while size and not has_failed(self.failure):
            size -= layout.pair_rows(target, source, size, address(rows))
            self.queue(device_copier, address(rows), direction)
        layout.skip(target, size)
        layout.skip(source, size)

    def queue(
        self, device_copier: DeviceCopier, rows: pointer[Rows], direction: cython.int
    ) -> cython.void:
        """Queues a copy, merging runs that are adjacent on both sides, as a model's often are."""
        held = address(device_copier.held)
        if (
            held.run
            and held.count == rows.count == 1
            and direction == device_copier.held_direction
            and held.target + held.run == rows.target
            and held.source + held.run == rows.source
        ):
            held.run += rows.run
        else:
            self.queue_held(device_copier)
            held[0], device_copier.held_direction = rows[0], direction

    def queue_held(self, device_copier: DeviceCopier) -> cython.void:
        held = address(device_copier.held)
        may_store: bint = self.stores and device_copier.held_direction == UPLOAD and held.count == 1
        if held.run and may_store and not has_failed(self.failure):
            device_copier.busy = True
            if device_copier.engine.store(held.target, held.source, held.run):
                held.run = 0
        if held.run and not has_failed(self.failure):
            device_copier.busy = True
            self.note(device_copier, device_copier.engine.copy(held, device_copier.held_direction))
        held.run = 0

    def flush(self, device_copier: DeviceCopier) -> cython.void:
        """Submits the queued copies, so that the device runs while the CPU uses the other half."""
        self.queue_held(device_copier)
        self.note(device_copier, device_copier.engine.flush())

    def wait(self, device_copier: DeviceCopier) -> cython.void:
        self.queue_held(device_copier)
        if device_copier.busy:
            device_copier.busy = False
            self.note(device_copier, device_copier.engine.finish())

    def settle(self, device_copier: DeviceCopier) -> cython.void:
        self.start_pending(device_copier)
        self.wait(device_copier)
        device_copier.used = device_copier.filled = device_copier.coming = 0

    def note(self, device_copier: DeviceCopier, outcome: Outcome) -> cython.void:
        if outcome.call != NULL and not has_failed(self.failure):
            self.failure = Failure(outcome, device_copier.device)

    def __dealloc__(self) -> None:
        free_buffer(address(self.pins))


def borrow(stores: bint = False) -> Copier:
    """Returns an idle copier or a new one. Reuse saves pinning new bounce buffers in a loop."""
    copier: Copier = None
    while idle and (copier is None or copier.generation != fork.generation):
        copier = idle.pop()
    if copier is None or copier.generation != fork.generation:
        copier = Copier.__new__(Copier)
        copier.kept, copier.generation = [], fork.generation
    copier.stores = stores
    if stores:
        for device_copier in copier.kept:
            cast(DeviceCopier, device_copier).engine.prepare_stores()
    return copier


def give_back(copier: Copier) -> cython.int:
    device_copier: DeviceCopier
    for device_copier in copier.kept:
        device_copier.staging, device_copier.staging_owner = (
            NULL,
            None,
        )  # not reused, since the last peer may still have it mapped
    if len(idle) < MAX_IDLE:
        idle.append(copier)
    return 0


def conclude(copier: Copier) -> cython.int:
    """Waits for a borrowed copier's copies, gives it back, and raises if one of them failed."""
    failure = cython.declare(Failure)
    with cython.nogil:
        failure = copier.finish()
    give_back(copier)
    if has_failed(failure):
        raise error_of(failure)
    return 0


def error_of(failure: Failure) -> object:
    backend = registry.by_index[failure.device].backend
    return backend.error(failure.outcome.call.decode(), failure.outcome.code)


def drop_idle() -> cython.int:
    idle.clear()
    return 0
