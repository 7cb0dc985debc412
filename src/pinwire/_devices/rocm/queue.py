"""Starts the runtime's asynchronous copies, in as few calls as it allows, and waits for them.

Each copy, or each descriptor of a batch, has a signal of its own. A shared signal could not tell
which copies are still running after a failure, and without PCIe atomics the runtime overwrites a
signal instead of decrementing it. The signals are of the kind that the host polls. The other kind
takes one of the driver's 4,096 events, which HIP needs too.
"""

import cython
from cython import NULL, address, bint, cast, declare, p_char, pointer, sizeof
from cython.cimports.libc.stdint import UINT32_MAX, UINT64_MAX, int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memmove, memset
from cython.cimports.pinwire._devices.engine import DOWNLOAD, UPLOAD, Outcome, Rows
from cython.cimports.pinwire._devices.rocm import calls
from cython.cimports.pinwire._devices.rocm.calls import Dim3, PitchedPointer, checked, hsa
from cython.cimports.pinwire._devices.rocm.queue import (
    COPY_OP_VERSION,
    DEVICE_TO_DEVICE,
    DEVICE_TO_HOST,
    FAILURE_WAIT,
    HOST_TO_DEVICE,
    MAX_AWAITED,
    MAX_BATCH,
    MAX_ENTRIES,
    MAX_OPS,
    MAX_SIGNALS,
    MIN_LARGE,
    CopyOp,
)
from cython.cimports.pinwire._linux.atomics import fence
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._util.buffer import extend, free_buffer
from cython.cimports.posix.unistd import usleep


@cython.final
@cython.cclass
class CopyQueue:
    """Takes addresses as the GPU sees them. No range may cross the end of its allocation."""

    def __init__(self, gpu: uint64_t, cpu: uint64_t) -> None:
        self.gpu, self.cpu = gpu, cpu
        self.has_batches, self.has_rectangles = hsa.amd_memory_async_batch_copy != NULL, True

    def __dealloc__(self) -> None:
        if not calls.is_inherited():
            with cython.nogil:
                self.wait()
                for index in range(self.signals.size // sizeof(uint64_t)):
                    hsa.signal_destroy(cast(pointer[uint64_t], self.signals.data)[index])
        free_buffer(address(self.signals))

    def add(self, target: p_char, source: p_char, size: uint64_t, direction: cython.int) -> Outcome:
        if size >= MIN_LARGE or not self.has_batches:
            return self.start(target, source, size, direction)
        if self.listed == MAX_BATCH or direction != self.direction:
            outcome = self.flush()
            if outcome.code:
                return outcome
        index = self.listed
        self.targets[index], self.sources[index], self.sizes[index] = target, source, size
        self.listed, self.direction = index + 1, direction
        return checked(NULL, 0)

    def add_rectangle(self, rows: pointer[Rows], direction: cython.int) -> bint:
        """Starts one 2-D copy of rows that have pitches. Returns False if the runtime cannot."""
        bits: uint64_t = cast(uint64_t, rows.target) | cast(uint64_t, rows.source)
        is_aligned: bint = not (bits | rows.target_step | rows.source_step) & 3
        suits: bint = is_aligned and rows.run < MIN_LARGE and rows.count <= UINT32_MAX
        signal: uint64_t = 0
        # A full queue is left to `add`, which can report the failure of an earlier copy.
        if not (suits and self.has_rectangles) or self.busy >= MAX_SIGNALS:
            return False
        if self.next_signal(0, address(signal)).code:
            return False
        to = PitchedPointer(rows.target, rows.target_step, 0)
        origin = PitchedPointer(rows.source, rows.source_step, 0)
        corner, extent = Dim3(0, 0, 0), Dim3(rows.run, rows.count, 1)
        kind: cython.int = DEVICE_TO_DEVICE
        if direction == UPLOAD:
            kind = HOST_TO_DEVICE
        elif direction == DOWNLOAD:
            kind = DEVICE_TO_HOST
        status = hsa.amd_memory_async_copy_rect(
            address(to),
            address(corner),
            address(origin),
            address(corner),
            address(extent),
            self.gpu,
            kind,
            0,
            NULL,
            signal,
        )
        # Any other refusal means that the GPU is too old, or that its DMA engines are turned off.
        self.has_rectangles = status in (0, calls.STATUS_ERROR_INVALID_ARGUMENT)
        return not self.started("hsa_amd_memory_async_copy_rect", status).code

    def flush(self) -> Outcome:
        count, self.listed = self.listed, 0
        outcome = checked(NULL, 0)
        if count > 1 and self.has_batches:
            outcome = self.start_batch(count)
            if not is_refusal(outcome.code):
                return outcome
            self.has_batches = False  # the first versions of the call take no lists
        for index in range(count):
            outcome = self.start(
                self.targets[index], self.sources[index], self.sizes[index], self.direction
            )
            if outcome.code:
                break
        return outcome

    def finish(self) -> Outcome:
        last = self.flush()
        earlier = self.wait()
        return earlier if earlier.code else last

    def start(
        self, target: p_char, source: p_char, size: uint64_t, direction: cython.int
    ) -> Outcome:
        signal: uint64_t = 0
        outcome = self.next_signal(0, address(signal))
        if outcome.code:
            return outcome
        to: uint64_t = self.cpu if direction == DOWNLOAD else self.gpu
        origin: uint64_t = self.cpu if direction == UPLOAD else self.gpu
        status = hsa.amd_memory_async_copy(target, to, source, origin, size, 0, NULL, signal)
        return self.started("hsa_amd_memory_async_copy", status)

    def start_batch(self, count: cython.int) -> Outcome:
        ops = declare(CopyOp[MAX_OPS])
        agents = declare(uint64_t[MAX_ENTRIES])
        most: cython.int = min(count, cast(cython.int, MAX_ENTRIES))
        for index in range(most):
            agents[index] = self.cpu if self.direction == DOWNLOAD else self.gpu
        op_count: cython.int = (count + MAX_ENTRIES - 1) // MAX_ENTRIES
        memset(ops, 0, op_count * sizeof(CopyOp))
        for number in range(op_count):
            op: pointer[CopyOp] = address(ops[number])
            outcome = self.next_signal(number, address(op.completion_signal))
            if outcome.code:
                return outcome
            first: cython.int = number * MAX_ENTRIES
            op.version = COPY_OP_VERSION
            op.num_entries = min(count - first, cast(cython.int, MAX_ENTRIES))
            op.src_agent = self.cpu if self.direction == UPLOAD else self.gpu
            op.dst_agent_list = agents
            op.src_list = address(self.sources[first])
            op.dst_list = address(self.targets[first])
            op.size_list = address(self.sizes[first])
        status = hsa.amd_memory_async_batch_copy(ops, op_count, 0, NULL)
        if not status:
            self.busy += op_count
        elif op_count > 1 and not is_refusal(status):
            self.abandon(op_count)
        return checked("hsa_amd_memory_async_batch_copy", status)

    def abandon(self, count: cython.int) -> cython.void:
        """Gives up the signals of a batch that failed, some of whose copies may have started.

        The runtime does not say which, so they get far more time than they need. The signals are
        then neither used again nor destroyed.
        """
        signals = cast(pointer[uint64_t], self.signals.data) + self.busy
        end = now() + FAILURE_WAIT
        for index in range(count):
            while now() < end:
                condition, state = calls.SIGNAL_CONDITION_LT, calls.WAIT_STATE_BLOCKED
                if hsa.signal_wait_scacquire(signals[index], condition, 1, 0, state) < 1:
                    break
                usleep(1000)
        self.signals.size -= count * sizeof(uint64_t)
        memmove(signals, signals + count, self.signals.size - self.busy * sizeof(uint64_t))

    def next_signal(self, ahead: cython.size_t, signal: pointer[uint64_t]) -> Outcome:
        """Sets an idle signal to 1, passing over `ahead` of them. It stays idle until `started`."""
        if not ahead and self.busy >= MAX_SIGNALS:
            outcome = self.wait()
            if outcome.code:
                return outcome
        if (self.busy + ahead) * sizeof(uint64_t) < self.signals.size:
            signal[0] = cast(pointer[uint64_t], self.signals.data)[self.busy + ahead]
            hsa.signal_store_screlease(signal[0], 1)
            return checked(NULL, 0)
        slot = cast(pointer[uint64_t], extend(address(self.signals), sizeof(uint64_t)))
        if slot == NULL:
            return checked("hsa_amd_signal_create", calls.STATUS_ERROR_OUT_OF_RESOURCES)
        status = hsa.amd_signal_create(1, 0, NULL, calls.AMD_SIGNAL_AMD_GPU_ONLY, signal)
        slot[0] = signal[0]
        if status:
            self.signals.size -= sizeof(uint64_t)
        return checked("hsa_amd_signal_create", status)

    def started(self, call: cython.p_const_char, status: cython.int) -> Outcome:
        self.busy += not status
        return checked(call, status)

    def wait(self) -> Outcome:
        failure: cython.int = 0
        while self.busy > 1 and self.wait_for_many(address(failure)):
            pass
        while self.busy:  # wait for the newest first, since the others have usually ended by then
            value = hsa.signal_wait_scacquire(
                cast(pointer[uint64_t], self.signals.data)[self.busy - 1],
                calls.SIGNAL_CONDITION_LT,
                1,
                UINT64_MAX,
                calls.WAIT_STATE_BLOCKED,
            )
            if value < 0:
                failure = -1
            if value < 1:  # a wait may end early
                self.busy -= 1
        return checked("hsa_amd_memory_async_copy", failure)

    def wait_for_many(self, failure: cython.p_int) -> bint:
        """Waits for the newest signals in one call. Returns False if the runtime cannot."""
        if hsa.amd_signal_wait_all == NULL:
            return False
        conditions = declare(cython.int[MAX_AWAITED])
        limits = declare(int64_t[MAX_AWAITED])
        values = declare(int64_t[MAX_AWAITED])
        count: uint32_t = min(self.busy, cast(cython.size_t, MAX_AWAITED))
        for index in range(count):
            conditions[index], limits[index] = calls.SIGNAL_CONDITION_LT, 1
        signals = cast(pointer[uint64_t], self.signals.data) + (self.busy - count)
        state = calls.WAIT_STATE_BLOCKED
        if hsa.amd_signal_wait_all(count, signals, conditions, limits, UINT64_MAX, state, values):
            return False
        fence()  # unlike the wait for one signal, this call does not acquire
        for index in range(count):
            if values[index] < 0:
                failure[0] = -1
        self.busy -= count
        return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_refusal(status: cython.int) -> bint:
    """Whether a batch failed the checks that come before any copy."""
    return status in (calls.STATUS_ERROR_INVALID_ARGUMENT, calls.STATUS_ERROR_INVALID_AGENT)
