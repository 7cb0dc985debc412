"""The data path's view of a Neuron core.

libnrt's copies block. Those to and from the host are collected, and made by one call.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_int, pointer
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.pinwire._devices.engine import (
    BOUNCE_SIZE,
    UPLOAD,
    WITHIN,
    Engine,
    Outcome,
    Rows,
    outcome_of,
)
from cython.cimports.pinwire._devices.neuron.driver import NO_SHARING, Batch, BatchOp, Driver
from cython.cimports.pinwire._devices.neuron.engine import MAX_BATCH
from cython.cimports.pinwire._devices.rows import simplify
from cython.cimports.pinwire._devices.table import look_up


@cython.final
@cython.cclass
class NeuronEngine(Engine):
    def __init__(self, backend: object, driver: Driver) -> None:
        self.backend, self.driver = backend, driver
        self.bounce = cast(p_char, malloc(BOUNCE_SIZE))  # libnrt pins nothing
        if self.bounce == NULL:
            raise MemoryError(f"cannot allocate a bounce buffer of {BOUNCE_SIZE} bytes")

    def __dealloc__(self) -> None:
        free(self.bounce)

    def copy(self, rows: pointer[Rows], direction: cython.int) -> Outcome:
        has_batches: bint = (
            self.driver.nrt_tensor_read_batch != NULL and self.driver.nrt_tensor_write_batch != NULL
        )
        if direction == WITHIN or not has_batches or self.driver.forked():
            return self.driver.copy_rows(rows, direction)
        left = rows[0]
        outcome = outcome_of(NULL, 0)
        if left.count:
            simplify(address(left))
        while left.run and left.count and not outcome.code:
            outcome = self.add(Rows(left.target, 0, left.source, 0, left.run, 1), direction)
            left.target += left.target_step
            left.source += left.source_step
            left.count -= 1
        return outcome

    def add(self, run: Rows, direction: cython.int) -> Outcome:
        """Lists a run for the next batch, or copies it now if no one tensor holds all of it."""
        on_device = cast(uint64_t, run.target if direction == UPLOAD else run.source)
        tensor = look_up(address(self.driver.table), on_device, 1)
        offset = on_device - tensor.base
        if tensor.handle == NULL or run.run > tensor.length - offset:
            return self.driver.copy_rows(address(run), direction)
        if self.listed == MAX_BATCH or direction != self.direction:
            outcome = self.flush()
            if outcome.code:
                return outcome
        if not self.tensors or self.batches[self.tensors - 1].tensor != tensor.handle:
            self.batches[self.tensors] = Batch(tensor.handle, address(self.ops[self.listed]), 0)
            self.tensors += 1
        self.batches[self.tensors - 1].num_ops += 1
        host: p_char = run.source if direction == UPLOAD else run.target
        self.ops[self.listed], self.runs[self.listed] = BatchOp(offset, run.run, host), run
        self.listed, self.direction = self.listed + 1, direction
        return outcome_of(NULL, 0)

    def flush(self) -> Outcome:
        """Makes the listed copies. If libnrt refuses the batch, it makes them one by one."""
        count, tensors = self.listed, self.tensors
        self.listed = self.tensors = 0
        outcome = outcome_of(NULL, 0)
        is_batch: bint = count > 1 and not self.driver.forked()
        if not (is_batch and self.driver.copy_batches(self.batches, tensors, self.direction)):
            for index in range(count):
                outcome = self.driver.copy_rows(address(self.runs[index]), self.direction)
                if outcome.code:
                    break
        return outcome

    def finish(self) -> Outcome:
        return self.flush()

    def export_descriptor(self, base: uint64_t, length: uint64_t, fd: p_int) -> Outcome:
        return outcome_of("an export", NO_SHARING)

    def is_current(self, base: uint64_t, generation: uint64_t) -> bint:
        if self.driver.forked():
            return False
        found = look_up(address(self.driver.table), base, 1)
        return found.handle != NULL and found.base == base and found.generation == generation

    def open(
        self,
        handle: p_char,
        handle_size: uint32_t,
        fd: cython.int,
        length: uint64_t,
        base: pointer[p_char],
    ) -> Outcome:
        return outcome_of("an import", NO_SHARING)
