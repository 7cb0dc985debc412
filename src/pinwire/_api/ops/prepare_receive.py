"""Tells a new operation which message to receive, and where to put it."""

import cython
from cython import NULL, address, bint, cast, pointer, sizeof
from cython.cimports.libc.stdint import int64_t
from cython.cimports.pinwire._api.ops import prepare_device, prepare_rdma
from cython.cimports.pinwire._api.ops.operation import Operation
from cython.cimports.pinwire._codec import in_flight, pack, scatter_plan, staging
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._protocol.match_queue import Selector
from cython.cimports.pinwire._protocol.op import await_events


def set_selector(operation: Operation, selector: pointer[Selector], device: object) -> cython.int:
    operation.is_send, operation.op.recv.selector = False, selector[0]
    operation.plan.max_allocated = operation.endpoint.max_message_bytes
    operation.plan.device = (
        scatter_plan.AS_SENT if device is None else prepare_device.read_device(device)
    )
    return 0


def set_target(
    operation: Operation, target: object, partial: bint, deadline: int64_t
) -> cython.int:
    pack.pack_target(operation.packed, target, operation.endpoint.may_pickle)
    if operation.packed.count > 1:
        staging.mark_overlaps(operation.packed)
    return use_packed(operation, target, partial, deadline)


def use_packed(
    operation: Operation, target: object, partial: bint, deadline: int64_t
) -> cython.int:
    """Makes the operation fill the target that `operation.packed` holds."""
    op, packed, endpoint = address(operation.op), operation.packed, operation.endpoint
    operation.has_target, operation.target, op.recv.fills = True, target, True
    if in_flight.sends.entries.first != NULL:
        in_flight.mark_overlaps(packed, address(in_flight.sends))
    if packed.to_stage is not None:
        staging.stage(packed)
    if packed.on_device:
        operation.plan.events = prepare_device.prepare_target(endpoint, packed, deadline)
        await_events(op, operation.plan.events)
    if endpoint.link.rdma is not None:
        pieces = cast(pointer[Piece], packed.pieces.data)
        count = packed.pieces.size // sizeof(Piece)
        operation.mrs = prepare_rdma.for_target(endpoint, pieces, count)
        op.recv.mr_table = prepare_rdma.table_of(operation.mrs)
    return operation.plan.set_target(packed, partial)
