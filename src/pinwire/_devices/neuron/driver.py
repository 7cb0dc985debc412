"""Every call that needs an initialised libnrt, made without the GIL.

A mutex serialises the calls, since libnrt does not promise to be thread-safe. That also keeps a
tensor from being freed during a copy. The runtime is never closed, as other code may be using it.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer
from cython.cimports.libc.stdint import int64_t, uint64_t, uintptr_t
from cython.cimports.pinwire._devices.engine import (
    DOWNLOAD,
    UPLOAD,
    WITHIN,
    Outcome,
    Rows,
    outcome_of,
)
from cython.cimports.pinwire._devices.neuron.driver import (
    FORKED,
    FRAMEWORK_NONE,
    NO_ADDRESS,
    NO_HANDLE,
    NO_SHARING,
    NOT_LISTED,
    PLACEMENT_DEVICE,
    UNINITIALIZED,
    Access,
    AccessBatch,
    Allocate,
    Batch,
    Copy,
    Export,
    ExportPart,
    Free,
    GetAddress,
    GetSize,
    Init,
    Slice,
    Store,
)
from cython.cimports.pinwire._devices.table import RangeEntry, insert, look_up, peek, remove
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import lock, unlock

from pinwire.errors import PinwireError, UnavailableError

OWN_FAILURES = {
    NO_HANDLE: (
        ValueError,
        "the memory was freed, or pinwire did not allocate it, and libnrt reaches a tensor only "
        "by its handle; use pinwire.empty(device=...) or pinwire.memory.from_handle",
    ),
    NO_ADDRESS: (PinwireError, "libnrt gave the new tensor no address"),
    NOT_LISTED: (
        PinwireError,
        "the new tensor cannot be listed: the host is out of memory, or the runtime was restarted "
        "while tensors were alive",
    ),
    FORKED: (
        UnavailableError,
        "the Neuron runtime was started before this process was forked; start processes by spawn",
    ),
    NO_SHARING: (UnavailableError, "libnrt cannot share memory between processes"),
}


class Failure(Exception):
    """Carries the call's name and its status."""


@cython.final
@cython.cclass
class Driver:
    def __init__(self, addresses: dict[str, int]) -> None:
        """An optional function that the library lacks has the address 0."""
        self.nrt_init = cast(Init, function(addresses, "nrt_init"))
        self.nrt_tensor_allocate = cast(Allocate, function(addresses, "nrt_tensor_allocate"))
        self.nrt_tensor_free = cast(Free, function(addresses, "nrt_tensor_free"))
        self.nrt_tensor_get_va = cast(GetAddress, function(addresses, "nrt_tensor_get_va"))
        self.nrt_tensor_read = cast(Access, function(addresses, "nrt_tensor_read"))
        self.nrt_tensor_write = cast(Access, function(addresses, "nrt_tensor_write"))
        self.nrt_tensor_get_size = cast(GetSize, function(addresses, "nrt_tensor_get_size"))
        self.nrt_tensor_allocate_slice = cast(
            Slice, function(addresses, "nrt_tensor_allocate_slice")
        )
        self.nrt_tensor_read_batch = cast(AccessBatch, function(addresses, "nrt_tensor_read_batch"))
        self.nrt_tensor_write_batch = cast(
            AccessBatch, function(addresses, "nrt_tensor_write_batch")
        )
        self.nrt_tensor_copy = cast(Copy, function(addresses, "nrt_tensor_copy"))
        self.nrt_memcpy_to_device = cast(Store, function(addresses, "nrt_memcpy_to_device"))
        self.nrt_get_dmabuf_fd = cast(Export, function(addresses, "nrt_get_dmabuf_fd"))
        self.nrt_get_dmabuf_fd_v2 = cast(ExportPart, function(addresses, "nrt_get_dmabuf_fd_v2"))
        self.started_in = -1

    def check(self) -> None:
        """Raises in a forked child. Call it before any other method but `find`."""
        if self.forked():
            raise Failure("a call", FORKED)

    def forked(self) -> bint:
        """Returns whether this process was forked after libnrt was first used.

        If so, no call may be made, since threads that are gone may hold the locks.
        """
        return self.started_in >= 0 and self.started_in != fork.generation

    def find(self, start: uint64_t) -> tuple[int, int, int, int] | None:
        """Returns the core, base, length and generation of the tensor that holds the address."""
        entry = peek(address(self.table), start, 1)
        if entry == NULL:
            return None
        return entry.core, entry.base, entry.length, entry.generation

    def allocate(self, core: cython.int, nbytes: uint64_t) -> tuple[int, object]:
        owner: Owner = Owner.__new__(Owner)
        self.allocations += 1
        owner.entry = RangeEntry(0, nbytes, self.allocations, NULL, core)
        self.started_in = fork.generation
        with cython.nogil:
            outcome = self.create(address(owner.entry))
        if not outcome.code and not insert(address(self.table), address(owner.entry)):
            with cython.nogil:
                self.destroy(address(owner.entry))
            outcome = outcome_of("nrt_tensor_allocate", NOT_LISTED)
        raise_failure(outcome)
        owner.driver, owner.is_listed = self, True
        return owner.entry.base, owner

    def describe(self, handle: uintptr_t) -> tuple[int, int]:
        """Returns the address and the size of the application's tensor."""
        self.started_in = fork.generation
        with cython.nogil:
            lock(address(self.turn))
            base = cast(uintptr_t, self.nrt_tensor_get_va(cast(p_void, handle)))
            size = self.nrt_tensor_get_size(cast(p_void, handle))
            unlock(address(self.turn))
        return base, size

    def borrow(self, handle: uintptr_t, base: uint64_t, size: uint64_t, core: cython.int) -> object:
        """Lists the application's tensor for as long as the result lives. None if it overlaps."""
        owner: Owner = Owner.__new__(Owner)
        self.allocations += 1
        owner.entry = RangeEntry(base, size, self.allocations, cast(p_void, handle), core)
        if not insert(address(self.table), address(owner.entry)):
            return None
        owner.driver, owner.is_listed, owner.is_borrowed = self, True, True
        return owner

    def slice(self, start: uint64_t, length: uint64_t, memory: object) -> tuple[int, object]:
        """Returns a new handle for a part of a listed tensor, and an owner that frees it."""
        whole = look_up(address(self.table), start, 1)
        if whole.handle == NULL:
            raise Failure("nrt_tensor_allocate_slice", NO_HANDLE)
        owner: Owner = Owner.__new__(Owner)
        handle = address(owner.entry.handle)
        with cython.nogil:
            lock(address(self.turn))
            offset = start - whole.base
            status = self.nrt_tensor_allocate_slice(whole.handle, offset, length, "pinwire", handle)
            unlock(address(self.turn))
        raise_failure(outcome_of("nrt_tensor_allocate_slice", status))
        owner.driver, owner.memory = self, memory
        return cast(uintptr_t, handle[0]), owner

    def copy(
        self,
        target: uintptr_t,
        source: uintptr_t,
        nbytes: uint64_t,
        to_device: bint,
        from_device: bint,
    ) -> None:
        rows = Rows(cast(p_char, target), 0, cast(p_char, source), 0, nbytes, 1)
        direction: cython.int = (WITHIN if to_device else DOWNLOAD) if from_device else UPLOAD
        with cython.nogil:
            outcome = self.copy_rows(address(rows), direction)
        raise_failure(outcome)

    def export(self, start: uint64_t, length: uint64_t, first_form: bint) -> tuple[int, int]:
        """Returns a dma-buf descriptor, and the offset of `start` in it.

        `first_form` selects `nrt_get_dmabuf_fd` over its v2. The caller has checked that the
        library has the selected function.
        """
        fd: cython.int = -1
        offset: uint64_t = 0
        self.started_in = fork.generation
        with cython.nogil:
            lock(address(self.turn))
            if first_form:
                status = self.nrt_get_dmabuf_fd(start, length, address(fd))
                outcome = outcome_of("nrt_get_dmabuf_fd", status)
            else:
                status = self.nrt_get_dmabuf_fd_v2(start, length, address(fd), address(offset))
                outcome = outcome_of("nrt_get_dmabuf_fd_v2", status)
            unlock(address(self.turn))
        raise_failure(outcome)
        return fd, offset

    def create(self, entry: pointer[RangeEntry]) -> Outcome:
        handle = address(entry.handle)
        lock(address(self.turn))
        # Only a failed call can show that the application has not initialised the runtime.
        status = self.nrt_tensor_allocate(
            PLACEMENT_DEVICE, entry.core, entry.length, "pinwire", handle
        )
        outcome = outcome_of("nrt_tensor_allocate", status)
        if status == UNINITIALIZED:
            outcome = outcome_of("nrt_init", self.nrt_init(FRAMEWORK_NONE, "", ""))
            if not outcome.code:
                status = self.nrt_tensor_allocate(
                    PLACEMENT_DEVICE, entry.core, entry.length, "pinwire", handle
                )
                outcome = outcome_of("nrt_tensor_allocate", status)
        if not outcome.code:
            entry.base = cast(uintptr_t, self.nrt_tensor_get_va(entry.handle))
            if not entry.base:
                self.nrt_tensor_free(handle)
                outcome = outcome_of("nrt_tensor_get_va", NO_ADDRESS)
        unlock(address(self.turn))
        return outcome

    def destroy(self, entry: pointer[RangeEntry]) -> cython.void:
        lock(address(self.turn))
        self.nrt_tensor_free(address(entry.handle))
        unlock(address(self.turn))

    def copy_rows(self, rows: pointer[Rows], direction: cython.int) -> Outcome:
        if self.forked():
            return outcome_of("a copy", FORKED)
        run, count = rows.run, rows.count
        if rows.target_step == rows.source_step == cast(int64_t, run):
            run, count = run * count, 1
        target, source = rows.target, rows.source
        outcome = outcome_of(NULL, 0)
        lock(address(self.turn))
        while count and not outcome.code:
            outcome = self.copy_run(target, source, run, direction)
            target += rows.target_step
            source += rows.source_step
            count -= 1
        unlock(address(self.turn))
        return outcome

    def copy_batches(self, batches: pointer[Batch], count: uint64_t, direction: cython.int) -> bint:
        """Returns whether the copies were made. The caller has checked that libnrt has the call."""
        call = self.nrt_tensor_write_batch if direction == UPLOAD else self.nrt_tensor_read_batch
        lock(address(self.turn))
        status = call(batches, count, False)
        unlock(address(self.turn))
        return not status

    def copy_run(
        self, target: p_char, source: p_char, length: uint64_t, direction: cython.int
    ) -> Outcome:
        """Copies one run, with a call for each tensor that it crosses."""
        table = address(self.table)
        outcome = outcome_of(NULL, 0)
        to = origin = RangeEntry(0, 0, 0, NULL, 0)
        to_offset: uint64_t = 0
        offset: uint64_t = 0
        done: uint64_t = 0
        while done < length and not outcome.code:
            piece = length - done
            if direction != DOWNLOAD:
                to = look_up(table, cast(uintptr_t, target + done), 1)
                if to.handle == NULL:
                    if direction == UPLOAD:
                        return self.store(target, source, length)
                    return outcome_of("nrt_tensor_copy", NO_HANDLE)
                to_offset = cast(uintptr_t, target + done) - to.base
                piece = min(piece, to.length - to_offset)
            if direction != UPLOAD:
                origin = look_up(table, cast(uintptr_t, source + done), 1)
                if origin.handle == NULL:
                    if direction == DOWNLOAD:
                        return outcome_of("nrt_tensor_read", NO_HANDLE)
                    return outcome_of("nrt_tensor_copy", NO_HANDLE)
                offset = cast(uintptr_t, source + done) - origin.base
                piece = min(piece, origin.length - offset)
            if direction == UPLOAD:
                status = self.nrt_tensor_write(to.handle, source + done, to_offset, piece)
                outcome = outcome_of("nrt_tensor_write", status)
            elif direction == DOWNLOAD:
                status = self.nrt_tensor_read(origin.handle, target + done, offset, piece)
                outcome = outcome_of("nrt_tensor_read", status)
            else:
                status = self.nrt_tensor_copy(origin.handle, offset, to.handle, to_offset, piece)
                outcome = outcome_of("nrt_tensor_copy", status)
            done += piece
        return outcome

    def store(self, target: p_char, source: p_char, length: uint64_t) -> Outcome:
        """Writes to a tensor that the application allocated. The caller must validate the range."""
        ours = look_up(address(self.table), cast(uintptr_t, target), length)
        if ours.handle != NULL or self.nrt_memcpy_to_device == NULL:
            return outcome_of("nrt_tensor_write", NO_HANDLE)
        return outcome_of("nrt_memcpy_to_device", self.nrt_memcpy_to_device(target, source, length))


@cython.final
@cython.no_gc_clear
@cython.cclass
class Owner:
    """Frees its tensor when it is dropped, unless that is the application's."""

    def __dealloc__(self) -> None:
        if self.driver is None:
            return
        if self.driver.forked():  # the tensor is the parent's
            self.driver.table.guard.state = self.driver.table.guard.waiters = 0
        if self.is_listed:
            remove(address(self.driver.table), address(self.entry))
        if not (self.is_borrowed or self.driver.forked()):
            with cython.nogil:
                self.driver.destroy(address(self.entry))


def function(addresses: dict, name: str) -> p_void:
    return cast(p_void, cast(uintptr_t, addresses[name]))


@cython.cfunc
@cython.exceptval(-1, check=False)
def raise_failure(outcome: Outcome) -> cython.int:
    if outcome.code:
        raise Failure(outcome.call.decode(), outcome.code)
    return 0
