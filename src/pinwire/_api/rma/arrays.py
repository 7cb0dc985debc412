"""The arrays on either side of a window, and the owner's hold on them."""

from __future__ import annotations

import operator

import cython
from cython import NULL, address, bint, cast, p_char, pointer, size_t, sizeof
from cython.cimports.cpython.bytes import PyBytes_AS_STRING
from cython.cimports.libc.stdint import INT64_MAX, int64_t
from cython.cimports.libc.stdlib import free
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._api.endpoint import Endpoint
from cython.cimports.pinwire._api.ops import prepare_device, prepare_rdma
from cython.cimports.pinwire._codec.sharing import is_shared
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._memory import inspection, rows, storages
from cython.cimports.pinwire._memory.addresses import dtype_in
from cython.cimports.pinwire._memory.array import overlap
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._memory.inspection import View
from cython.cimports.pinwire._protocol import post
from cython.cimports.pinwire._protocol.op import CLOSED_HERE, NO_MEMORY
from cython.cimports.pinwire._protocol.rndv.source_map import DeviceAllocation
from cython.cimports.pinwire._transport.mr_set import MrSet
from cython.cimports.pinwire._util.buffer import extend_or_raise, free_buffer

from pinwire._memory.array import frameworks, gaps
from pinwire._util.interrupts import reraise_interrupt


def read_arrays(value: object, axis: object, name: str, as_target: bint) -> Arrays:
    if isinstance(axis, bool) or not hasattr(type(axis), "__index__"):
        raise TypeError(f"axis must be an integer; got {type(axis).__name__}")
    arrays: Arrays = Arrays.__new__(Arrays)
    arrays.holders, arrays.is_list = [], isinstance(value, (list, tuple))
    items = list(value) if arrays.is_list else [value]
    if not items:
        raise ValueError(f"{name} is an empty list")
    for number, item in enumerate(items):
        arrays.add(item, axis, f"{name}[{number}]" if arrays.is_list else name, as_target)
    pools = arrays.pools.pools = cast(pointer[Piece], arrays.memory.data)
    arrays.pools.count, arrays.pools.rows = len(items), arrays.shape[arrays.axis]
    if as_target:
        starts = {cast(size_t, pools[index].base) for index in range(arrays.pools.count)}
        if pools.nbytes and len(starts) < len(items):
            raise ValueError(f"{name} holds the same array twice, as a destination")
        tensors = [item for item in items if frameworks.is_instance(item, "torch", "Tensor")]
        if tensors:
            frameworks.mark_written(tensors)
    return arrays


@cython.final
@cython.cclass
class Arrays:
    """One array or a list of similar ones, with the axis along which rows are counted."""

    def add(self, value: object, axis: object, name: str, as_target: bint) -> cython.int:
        view = cython.declare(View)
        piece = address(view.piece)
        piece.axes = NULL
        try:
            try:
                holder = inspection.inspect(value, address(view), as_target)
            except (TypeError, ValueError) as noun:
                reraise_interrupt(noun)
                kind = TypeError if isinstance(noun, TypeError) else ValueError
                raise kind(f"cannot use {name}: it is {noun}") from None
            if holder is None:
                raise TypeError(f"{name} must be an array; got {type(value).__name__}")
            dtype = dtype_in(address(view))
            shape = tuple([view.shape[index] for index in range(view.ndim)])
            if self.shape is None:
                if not -view.ndim <= operator.index(axis) < view.ndim:
                    raise ValueError(f"{name} has the shape {shape}, and so no axis {axis}")
                self.shape, self.dtype, self.axis = shape, dtype, operator.index(axis) % len(shape)
            elif shape != self.shape or dtype != self.dtype:
                raise ValueError(
                    f"{name} is {dtype} of shape {shape}, unlike the first array, which is "
                    f"{self.dtype} of shape {self.shape}"
                )
            if as_target and not view.writable:
                raise ValueError(f"{name} is read-only")
            for index in range(view.piece.ndim):
                if as_target and view.piece.axes[index].stride == 0:
                    raise ValueError(f"{name} is a broadcast view, whose items share memory")
            if as_target and view.piece.axes != NULL and overlap.may_overlap_itself(piece):
                raise ValueError(f"{name} overlaps itself: some of its items share memory")
            if not view.code and gaps.hides_fields(value, as_target):
                raise ValueError(
                    f"{name} is a view of some fields of a structured array, and the others would "
                    "move with them; use the whole array, or numpy.lib.recfunctions.repack_fields"
                )
            self.holders.append(holder)
            self.pools.on_device |= view.piece.device != 0
            pool = cast(pointer[Piece], extend_or_raise(address(self.memory), sizeof(Piece)))
            return rows.describe_pool(pool, address(view), self.axis)
        finally:
            free(view.piece.axes)

    def prepare(
        self, endpoint: Endpoint, sends: bint, receives: bint, deadline: int64_t
    ) -> cython.int:
        """Finds out how the peer can reach the arrays, and prepares any device for copies."""
        pools, count = self.pools.pools, self.pools.count
        if endpoint.closing:  # nothing would release what a device sets up for it
            raise endpoint.failure(CLOSED_HERE)
        if self.pools.on_device:
            self.events = prepare_device.follow_streams(self.holders, deadline)
            if receives:
                prepare_device.copier_of(endpoint, True).prepare_for(pools, count)
            if sends:
                prepare_device.copier_of(endpoint, False).prepare_for(pools, count)
                self.records = prepare_device.records_for(endpoint, self.holders, True)
                self.pools.records = cast(
                    pointer[DeviceAllocation], PyBytes_AS_STRING(self.records)
                )
                self.pools.record_count = len(self.records) // sizeof(DeviceAllocation)
        elif sends and pools.nbytes:
            spans = cast(
                pointer[Piece], extend_or_raise(address(self.spans), count * sizeof(Piece))
            )
            for number in range(count):
                rows.span_of(pools + number, spans + number)
                if not is_shared(spans + number, 0):
                    return 0
            self.pools.spans = spans
        return 0

    def keep(self, remote_mrs: MrSet | None, target: MrSet | None) -> cython.void:
        self.remote_mrs, self.pools.remote_mrs = remote_mrs, prepare_rdma.table_of(remote_mrs)
        self.target, self.pools.target = target, prepare_rdma.table_of(target)

    def __len__(self) -> int:
        return self.pools.count

    def __dealloc__(self) -> None:
        for number in range(self.memory.size // sizeof(Piece)):
            free(cast(pointer[Piece], self.memory.data)[number].axes)
        free_buffer(address(self.memory))
        free_buffer(address(self.spans))


@cython.final
@cython.cclass
class Exposure:
    """The owner's hold on a window's arrays. The endpoint keeps it alive while it is open."""

    def __init__(self, endpoint: Endpoint, value: object, axis: object, writable: bint) -> None:
        self.arrays = read_arrays(value, axis, "arrays", writable)
        for item in value if self.arrays.is_list else [value]:
            if frameworks.is_instance(item, "torch", "Tensor") and (
                item.is_conj() or item.is_neg()
            ):
                raise ValueError(
                    "cannot expose a lazily conjugated or negated tensor, whose memory holds "
                    "other values than it shows"
                )
        self.arrays.prepare(endpoint, True, writable, INT64_MAX)
        if endpoint.link.rdma is not None:
            pools = address(self.arrays.pools)
            target = prepare_rdma.for_window(endpoint, pools, False) if writable else None
            self.arrays.keep(prepare_rdma.for_window(endpoint, pools, True), target)
        self.endpoint, self.exposed.writable = endpoint, writable
        self.exposed.arrays = address(self.arrays.pools)
        storages.watch(self.arrays.holders, None, address(self.exposed.storages))

    def __dealloc__(self) -> None:
        free_buffer(address(self.exposed.storages))

    def open(self, seal: object) -> object:
        """Opens the window and returns its key, `seal(slot)`, which ends in a 16-byte secret."""
        endpoint = self.endpoint
        self.slot = (
            endpoint.free_windows.pop() if endpoint.free_windows else len(endpoint.exposures)
        )
        endpoint.exposures[self.slot] = self
        try:
            key: bytes = seal(self.slot)
            memcpy(self.exposed.secret, cast(p_char, key) + len(key) - 16, 16)
            error = post.expose(endpoint, self.slot, address(self.exposed))
            if error == NO_MEMORY:
                raise MemoryError(f"cannot allocate a table of {self.slot + 1} windows")
            if error:
                raise endpoint.failure(error)
        except BaseException:
            self.close()
            raise
        return key

    def close(self) -> None:
        endpoint, slot = self.endpoint, self.slot
        if endpoint.exposures.get(slot) is not self:
            return
        if endpoint.generation == fork.generation:
            self.closers += 1
            with cython.nogil:
                post.revoke(endpoint, slot)
            self.closers -= 1
        # Only the last closer frees the slot, or a slower one could revoke the next window in it.
        if not self.closers and endpoint.exposures.get(slot) is self:
            endpoint.exposures[slot] = None
            endpoint.free_windows.append(slot)
            remote_mrs = self.arrays.remote_mrs
            self.arrays.keep(None, None)
            if remote_mrs is not None and endpoint.generation == fork.generation:
                endpoint.link.rdma.forget(remote_mrs)
