"""Turns a read or a write of a peer's window into operations. `terms` is what its key says."""

from __future__ import annotations

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.pinwire._api import request
from cython.cimports.pinwire._api.arguments import read_deadline
from cython.cimports.pinwire._api.endpoint import Endpoint
from cython.cimports.pinwire._api.ops import prepare_rdma
from cython.cimports.pinwire._api.ops.operation import Access, Operation, new_operation
from cython.cimports.pinwire._api.ops.prepare_device import DEFER
from cython.cimports.pinwire._api.rma.arrays import Arrays, read_arrays
from cython.cimports.pinwire._api.rma.indices import RowIndex, first_rows, read_rows
from cython.cimports.pinwire._linux import process
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._memory.rows import select
from cython.cimports.pinwire._protocol import rma, wire
from cython.cimports.pinwire._protocol.match_queue import Tag
from cython.cimports.pinwire._protocol.op import (
    MALFORMED,
    OK,
    PEER_FAILED,
    REVOKED,
    Envelope,
    Op,
    arrays_size,
    await_events,
    header_of,
)
from cython.cimports.pinwire._protocol.rma import RmaRequest, WindowArrays
from cython.cimports.pinwire._util.buffer import extend_or_raise, free_buffer

from pinwire.errors import MismatchError

last_number = cython.declare(uint64_t, 0)


def run(
    endpoint: Endpoint,
    terms: object,
    local: object,
    rows: object,
    local_rows: object,
    fence: object,
    timeout: object,
) -> object:
    """Runs a blocking write if `fence` is given, or a blocking read if it is None."""
    deadline = read_deadline(timeout)
    return prepare(endpoint, terms, local, rows, local_rows, fence, deadline).run(deadline, timeout)


def start(
    endpoint: Endpoint,
    terms: object,
    local: object,
    rows: object,
    local_rows: object,
    fence: object,
) -> object:
    operation = prepare(endpoint, terms, local, rows, local_rows, fence, DEFER)
    operation.watch_storages(cast(RmaExchange, operation.access).local.holders, None)
    return request.start(operation)


def ask_if_open(endpoint: Endpoint, terms: object, timeout: object) -> None:
    """Raises RevokedError if the window is closed.

    The owner answers only after its earlier copy steps have ended, so this also serves as a fence.
    """
    reading(endpoint, terms, first_rows(0), RmaExchange()).run(read_deadline(timeout), timeout)


def peer_is_halted(endpoint: Endpoint) -> bool:
    """Whether all the peer's threads are stopped, asleep or dead. False if that is unknown."""
    pid: cython.int = visible_pid(endpoint)
    return pid != 0 and process.is_halted(pid)


def owner_is_running(endpoint: Endpoint) -> bool:
    """Whether the peer is known to be running, or waiting for a core, on this host."""
    pid: cython.int = visible_pid(endpoint)
    return pid != 0 and not process.is_halted(pid)


def visible_pid(endpoint: Endpoint) -> int:
    """The peer's pid in this process's /proc, or 0."""
    return (endpoint.peer_pid or 0) if process.proc_is_ours() else 0


@cython.final
@cython.cclass
class RmaExchange(Access):
    def let_go(self) -> cython.void:
        self.local = None

    def __dealloc__(self) -> None:
        free_buffer(address(self.pieces))
        free_buffer(address(self.header))


@cython.cfunc
def prepare(
    endpoint: Endpoint,
    terms: object,
    local: object,
    rows: object,
    local_rows: object,
    fence: object,
    deadline: int64_t,
) -> Operation:
    writes: bint = fence is not None
    if writes and not terms.writable:
        raise ValueError("the window is read-only; its owner can expose it with writable=True")
    exchange = RmaExchange()
    arrays = exchange.local = read_arrays(local, terms.axis, "local", not writes)
    check_match(arrays, terms)
    length: int64_t = terms.shape[terms.axis]
    theirs = first_rows(length) if rows is None else read_rows(rows, length, "rows", writes)
    count = theirs.selection.count
    if local_rows is not None:
        exchange.rows = read_rows(local_rows, arrays.pools.rows, "local_rows", not writes)
    elif count <= arrays.pools.rows:
        exchange.rows = first_rows(count)
    else:
        raise MismatchError(f"{count} rows are to move, and local has only {arrays.pools.rows}")
    if exchange.rows.selection.count != count:
        raise ValueError(f"rows names {count} rows, and local_rows {exchange.rows.selection.count}")
    ours = address(exchange.rows.selection)
    nbytes = select(arrays.pools.pools, arrays.pools.count, ours, address(exchange.pieces))
    if nbytes < 0:
        raise MemoryError(f"cannot describe {count} rows of {arrays.pools.count} arrays")
    exchange.nbytes, exchange.fence = nbytes, fence
    arrays.prepare(endpoint, writes, not writes, deadline)
    if endpoint.link.rdma is not None and writes:  # the owner gets keys to the chosen rows alone
        pieces = cast(pointer[Piece], exchange.pieces.data)
        arrays.keep(prepare_rdma.for_source(endpoint, pieces, arrays.pools.count), None)
    elif endpoint.link.rdma is not None and cast(uint64_t, nbytes) > endpoint.settings.eager_limit:
        arrays.keep(None, prepare_rdma.for_window(endpoint, address(arrays.pools), False))
    if writes:
        operation = asking(endpoint, terms, rma.WRITE, theirs, exchange)
        operation.has_target = True
    else:
        operation = reading(endpoint, terms, theirs, exchange)
    await_events(address(operation.op), arrays.events)
    return operation


@cython.cfunc
@cython.exceptval(-1, check=False)
def check_match(local: Arrays, terms: object) -> cython.int:
    if local.is_list != terms.is_list or len(local) != terms.pools:
        ours = f"a list of {len(local)}" if local.is_list else "one array"
        theirs = f"a list of {terms.pools}" if terms.is_list else "one array"
        raise MismatchError(f"local is {ours}, and the window {theirs}")
    axis = terms.axis
    row, wanted = (
        local.shape[:axis] + local.shape[axis + 1 :],
        terms.shape[:axis] + terms.shape[axis + 1 :],
    )
    if local.dtype != terms.dtype or row != wanted:
        raise MismatchError(
            f"local is {local.dtype} of shape {local.shape}, and the window {terms.dtype} of shape "
            f"{terms.shape}; they may differ only in the length of axis {axis}"
        )
    return 0


@cython.cfunc
def reading(endpoint: Endpoint, terms: object, rows: RowIndex, exchange: RmaExchange) -> Operation:
    global last_number
    on_device: bint = exchange.nbytes and exchange.local.pools.on_device
    verb = rma.READ_BY_RNDV if on_device else rma.READ
    exchange.request = asking(endpoint, terms, verb, rows, RmaExchange())
    operation = new_operation(endpoint, wire.ANSWERS)
    operation.is_send, operation.has_target, operation.access = False, True, exchange
    op = address(operation.op)
    op.recv.place, op.recv.context, op.recv.fills = place, cast(p_void, exchange), True
    op.on_device = op.bounced = on_device
    op.recv.mr_table = NULL if exchange.local is None else exchange.local.pools.target
    last_number += 1
    op.recv.selector.tag = exchange.request.op.node.tag = Tag(last_number, 0)
    op.recv.selector.mask = Tag(~cast(uint64_t, 0), 0xFFFFFFFF)
    return operation


@cython.cfunc
def asking(
    endpoint: Endpoint, terms: object, verb: cython.int, rows: RowIndex, exchange: RmaExchange
) -> Operation:
    selection, header = rows.selection, address(exchange.header)
    index_size: uint64_t = 0 if selection.index == NULL else 8 * selection.count
    request_header = cast(
        pointer[RmaRequest], extend_or_raise(header, sizeof(RmaRequest) + index_size)
    )
    memset(request_header, 0, sizeof(RmaRequest))
    request_header.verb, request_header.listed, request_header.window = (
        verb,
        selection.index != NULL,
        terms.slot,
    )
    request_header.start, request_header.step, request_header.count = (
        selection.start,
        selection.step,
        selection.count,
    )
    secret: bytes = terms.secret
    memcpy(request_header.secret, cast(p_char, secret), 16)
    if index_size:
        memcpy(request_header + 1, selection.index, index_size)
    operation = new_operation(endpoint, wire.WINDOWS)
    operation.is_send, operation.access = True, exchange
    op = address(operation.op)
    op.node.tag, op.send.sync = Tag(0, 0), verb == rma.WRITE
    pools: pointer[WindowArrays] = NULL
    if exchange.local is not None:
        pools, selection = address(exchange.local.pools), exchange.rows.selection
    pieces = cast(pointer[Piece], exchange.pieces.data)
    if not rma.load(endpoint, op, header, pools, address(selection), pieces, exchange.nbytes):
        raise MemoryError(f"cannot allocate a source map of {selection.count} rows")
    return operation


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def place(op: pointer[Op], envelope: pointer[Envelope], max_kept: uint64_t) -> cython.int:
    """Checks the response to a read, and points the receive at the local rows."""
    if arrays_size(envelope) != 8:
        return MALFORMED
    status = cast(pointer[int64_t], header_of(envelope))[0]
    if status != rma.SERVED:
        return REVOKED if status == rma.NOT_OPEN else PEER_FAILED
    if envelope.nbytes != cast(RmaExchange, op.recv.context).nbytes or (
        op.on_device and not envelope.at_sender
    ):
        return MALFORMED
    layout.start(
        address(op.cursor), cast(pointer[Piece], cast(RmaExchange, op.recv.context).pieces.data)
    )
    return OK
