"""Gives a new operation its message, and decides how the peer gets at the message's arrays."""

import cython
from cython import NULL, address, bint, cast, pointer, sizeof
from cython.cimports.libc.stdint import INT64_MAX, int64_t
from cython.cimports.pinwire._api.arguments import read_tag
from cython.cimports.pinwire._api.ops import prepare_device, prepare_rdma
from cython.cimports.pinwire._api.ops.operation import Operation
from cython.cimports.pinwire._api.ops.prepare_device import DEFER
from cython.cimports.pinwire._codec import in_flight, pack, sharing, staging
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._memory.host import arenas

from pinwire import errors


def set_message(
    operation: Operation, obj: object, tag: object, sync: bint, name: str | None
) -> cython.int:
    read_tag(address(operation.op.node.tag), tag, "tag")
    operation.is_send, operation.op.send.sync = True, sync
    operation.packed.may_attach = not operation.endpoint.remote
    pack.pack(operation.packed, obj, operation.endpoint.may_pickle, name)
    use_packed(operation)
    return 0


def use_packed(operation: Operation) -> cython.void:
    """Makes the operation a send of what `operation.packed` holds."""
    op, packed = address(operation.op), operation.packed
    operation.is_send = True
    op.send.header, op.send.header_size = packed.header.data, packed.header.size
    op.nbytes = packed.nbytes
    op.send.descriptors = cast(cython.p_int, packed.descriptors.data)
    op.send.descriptor_count = packed.descriptors.size // sizeof(cython.int)
    layout.start(address(op.cursor), cast(pointer[Piece], packed.pieces.data))


def share(operation: Operation, copy: bint, deadline: int64_t) -> cython.int:
    """Decides whether a send's arrays are viewed, mapped, read by RDMA or copied."""
    op, packed, endpoint = address(operation.op), operation.packed, operation.endpoint
    may_map: bint = arenas.count and endpoint.link.is_local
    if may_map and not copy:
        sharing.take_views(packed, op.send.writable)
        op.nbytes, op.viewed = packed.nbytes, packed.viewed
    if op.send.writable:
        check_writable(operation)
    if op.send.replaces:
        snapshot(operation, INT64_MAX if deadline == DEFER else deadline)
    if in_flight.receives.entries.first != NULL:  # a pending receive may overwrite the source
        in_flight.mark_overlaps(packed, address(in_flight.receives))
    if packed.to_stage is not None:
        staging.snapshot(packed)
    if op.send.replaces:
        sharing.release_copied(packed)
    if op.viewed:
        op.send.lent = cast(pointer[Piece], packed.lent.data)
        op.send.lent_count = packed.lent.size // sizeof(Piece)
    if packed.on_device:
        operation.kept.append(prepare_device.prepare_send(endpoint, op, packed, deadline))
    elif may_map and not op.viewed and op.nbytes > endpoint.settings.eager_limit:  # noqa: SIM102
        if not (op.send.replaces or op.send.descriptor_count) and sharing.make_mappable(packed):
            op.send.lent, op.send.lent_count = op.cursor.first, packed.pieces.size // sizeof(Piece)
    if endpoint.link.rdma is not None and not op.send.replaces:
        operation.mrs = prepare_rdma.for_send(endpoint, op, packed)
    return 0


def snapshot(operation: Operation, deadline: int64_t) -> cython.int:
    """Makes a send use copies of its arrays, so that the originals may change."""
    packed = operation.packed
    if packed.on_device:
        prepare_device.follow_streams(prepare_device.holders_of(packed), deadline)
    for number in range(packed.count):
        packed.mark_staged(number)
    packed.on_device = False
    return 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def check_writable(operation: Operation) -> cython.int:
    """Refuses a send whose receiver would only write to a copy, which nobody would notice."""
    endpoint = operation.endpoint
    if endpoint.remote:
        raise errors.UnavailableError(
            f"{endpoint.name}: writable=True needs shared memory, and this connection "
            f"uses the {endpoint.transport} transport; use expose(writable=True) instead"
        )
    if not operation.op.viewed:
        raise ValueError(
            "writable=True needs a host array from this process's pinwire.empty or Pool, and "
            "obj holds none"
        )
    return 0
