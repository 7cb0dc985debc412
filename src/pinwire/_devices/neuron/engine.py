"""The data path's view of a Neuron core. libnrt's copies block, so nothing is ever queued."""

import cython
from cython import NULL, address, bint, cast, p_char, p_int, pointer
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.pinwire._devices.engine import BOUNCE_SIZE, Engine, Outcome, Rows, outcome_of
from cython.cimports.pinwire._devices.neuron.driver import NO_SHARING, Driver
from cython.cimports.pinwire._devices.neuron.table import look_up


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
        return self.driver.copy_rows(rows, direction)

    def finish(self) -> Outcome:
        return outcome_of(NULL, 0)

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
