"""Writes and checks source maps. source_map.pxd gives the format."""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import INT64_MAX, int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcmp, memcpy
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import MAX_AXES, Axis, Piece, overflows
from cython.cimports.pinwire._memory.host.imported import Bundle, pieces_of
from cython.cimports.pinwire._protocol.rndv.source_map import (
    LOANED,
    MAPPABLE,
    MIXED,
    PRIVATE,
    STAGED,
    STREAMED,
    UNSHARED,
    DeviceAllocation,
    Extent,
    MapHeader,
    SourceMap,
    Sources,
)
from cython.cimports.pinwire._util.buffer import Buffer, extend


def write(
    header: pointer[Buffer], pieces: pointer[Piece], count: uint64_t, sources: pointer[Sources]
) -> bint:
    """Appends a source map of the pieces. Returns False if memory runs out."""
    start = header.size
    records_size, index_size = (
        sources.record_count * sizeof(DeviceAllocation),
        8 * sources.index_length,
    )
    addr = extend(header, sizeof(MapHeader) + records_size + index_size)
    if addr == NULL:
        return False
    if records_size:
        memcpy(addr + sizeof(MapHeader), sources.records, records_size)
    if index_size:
        memcpy(addr + sizeof(MapHeader) + records_size, sources.index, index_size)
    sources.highest = highest_of(sources.index, sources.index_length)
    map_header = MapHeader(sources.record_count, 0, sources.index_length)
    for number in range(count):
        piece: pointer[Piece] = pieces + number
        written: cython.int
        if not piece.nbytes:
            continue
        if piece.device:
            written = write_device_piece(header, piece, sources)
        elif sources.loans != NULL:
            written = write_extent(header, piece, LOANED, number, sources.loans[number].base)
        else:
            written = write_extent(header, piece, PRIVATE if sources.for_cma else STREAMED, 0, NULL)
        if not written:
            return False
        map_header.extents += written
    cast(pointer[MapHeader], header.data + start)[0] = map_header
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write_device_piece(
    header: pointer[Buffer], piece: pointer[Piece], sources: pointer[Sources]
) -> cython.int:
    """Writes a piece's extents. Returns how many, or 0 if memory runs out.

    A contiguous piece has one for each allocation, and any other has one in all.
    """
    number = find_record(sources, piece.device, lowest_of(piece, sources.highest))
    if number < 0:
        return write_unmapped(header, piece, sources)
    record: pointer[DeviceAllocation] = sources.records + number
    base = cast(p_char, record.base)
    if piece.axes != NULL:
        most: uint64_t = sources.record_count - number
        if record.handle_size != UNSHARED and span_of(piece, sources.highest, base, record, most):
            return write_extent(header, piece, MAPPABLE, number, base)
        return write_unmapped(header, piece, sources)
    part: Piece = piece[0]
    left: uint64_t = piece.nbytes
    count: cython.int = 0
    while left:
        record = sources.records + number
        part.nbytes = part.run = min(left, record.base + record.length - cast(uint64_t, part.base))
        if record.handle_size == UNSHARED:
            if not write_unmapped(header, address(part), sources):
                return 0
        elif not write_extent(header, address(part), MAPPABLE, number, cast(p_char, record.base)):
            return 0
        part.base += part.nbytes
        left -= part.nbytes
        count += 1
        number = find_record(sources, piece.device, part.base) if left else 0
        if number < 0:
            part.nbytes = part.run = left
            return count + 1 if write_unmapped(header, address(part), sources) else 0
    return count


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write_unmapped(
    header: pointer[Buffer], piece: pointer[Piece], sources: pointer[Sources]
) -> bint:
    number: int64_t = sources.record_count - 1
    while number >= 0 and sources.records[number].is_staging:
        if cast(cython.int, sources.records[number].device_id.index) == piece.device:
            return write_extent(header, piece, STAGED, number, NULL)
        number -= 1
    return write_extent(header, piece, STREAMED, 0, NULL)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write_extent(
    header: pointer[Buffer],
    piece: pointer[Piece],
    reach: cython.int,
    source: uint64_t,
    origin: p_char,
) -> bint:
    opaque: bint = reach in (STREAMED, STAGED)
    ndim: cython.int = 0 if opaque else piece.ndim
    extent = cast(pointer[Extent], extend(header, sizeof(Extent) + ndim * sizeof(Axis)))
    if extent == NULL:
        return False
    extent[0] = Extent(reach, ndim, 0, 0, source, 0, piece.nbytes, piece.nbytes)
    if not opaque:
        extent.address, extent.run = piece.base - origin, piece.run
        extent.indexed = 0 if piece.index == NULL else piece.indexed + 1
    if ndim:  # otherwise `axes` may be NULL
        memcpy(extent + 1, piece.axes, ndim * sizeof(Axis))
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def find_record(sources: pointer[Sources], device: cython.int, addr: p_char) -> int64_t:
    wanted = cast(uint64_t, addr)
    low: int64_t = 0
    high: int64_t = sources.record_count
    while low < high:
        middle: int64_t = (low + high) // 2
        record: pointer[DeviceAllocation] = sources.records + middle
        index: cython.int = record.device_id.index
        if record.is_staging or index > device or (index == device and record.base > wanted):
            high = middle
        elif index < device or wanted - record.base >= record.length:
            low = middle + 1
        else:
            return middle
    return -1


def record_in(data: p_char, number: uint64_t) -> pointer[DeviceAllocation]:
    """Returns a record of a source map that this side wrote, or NULL if there is no such record."""
    if number >= cast(pointer[MapHeader], data).records:
        return NULL
    return cast(pointer[DeviceAllocation], data + sizeof(MapHeader)) + number


def read(
    peer_map: pointer[SourceMap],
    data: p_char,
    size: uint64_t,
    nbytes: uint64_t,
    loans: pointer[Bundle],
    memory: pointer[Buffer],
) -> cython.int:
    """Checks a peer's source map and builds its pieces. Returns 0, EPROTO or ENOMEM.

    The `base` of a piece in a device allocation is its offset within that allocation.
    """
    if size < sizeof(MapHeader):
        return errno.EPROTO
    map_header = cast(pointer[MapHeader], data)
    end = data + size
    fixed: uint64_t = sizeof(MapHeader) + map_header.records * sizeof(DeviceAllocation)
    if (
        map_header.index_length > size
        or fixed + 8 * map_header.index_length + map_header.extents * sizeof(Extent) > size
    ):
        return errno.EPROTO
    peer_map.records = cast(pointer[DeviceAllocation], map_header + 1)
    index = cast(pointer[int64_t], data + fixed)
    highest = highest_of(index, map_header.index_length)
    if highest < 0:
        return errno.EPROTO
    size_of_each: uint64_t = sizeof(Piece) + sizeof(p_void) + sizeof(uint32_t)
    pieces = cast(pointer[Piece], extend(memory, map_header.extents * size_of_each))
    if pieces == NULL:
        return errno.ENOMEM
    peer_map.extents = cast(pointer[pointer[Extent]], pieces + map_header.extents)
    peer_map.spans = cast(pointer[uint32_t], peer_map.extents + map_header.extents)
    peer_map.record_count = map_header.records
    data = cast(p_char, index + map_header.index_length)
    for number in range(map_header.extents):
        extent = peer_map.extents[number] = cast(pointer[Extent], data)
        if cast(uint64_t, end - data) < sizeof(Extent) or extent.ndim > MAX_AXES:
            return errno.EPROTO
        data += sizeof(Extent) + extent.ndim * sizeof(Axis)
        if data > end or extent.nbytes > nbytes or extent.indexed > extent.ndim:
            return errno.EPROTO
        piece: pointer[Piece] = pieces + number
        layout.set_flat(piece, cast(p_char, extent.address), extent.nbytes)
        piece.run, piece.ndim = extent.run, extent.ndim
        if extent.ndim:
            piece.axes = cast(pointer[Axis], extent + 1)
        if extent.indexed:
            piece.index, piece.indexed = index, extent.indexed - 1
        peer_map.spans[number] = check_extent(peer_map, map_header, extent, piece, highest, loans)
        if not peer_map.spans[number]:
            return errno.EPROTO
        if extent.reach == LOANED:
            piece.base = pieces_of(loans)[extent.source].base + extent.address
        peer_map.reach = extent.reach if number == 0 or peer_map.reach == extent.reach else MIXED
        nbytes -= extent.nbytes
    if nbytes or data != end or not map_header.extents:
        return errno.EPROTO
    peer_map.pieces = pieces
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def check_extent(
    peer_map: pointer[SourceMap],
    map_header: pointer[MapHeader],
    extent: pointer[Extent],
    piece: pointer[Piece],
    highest: int64_t,
    loans: pointer[Bundle],
) -> uint32_t:
    """Returns 0 unless the piece makes sense, and stays inside what it is said to lie in.

    Otherwise it returns the number of allocations that hold it, which on the host is 1.
    """
    length: uint64_t = INT64_MAX // 2
    if extent.reach == LOANED:
        if loans == NULL or extent.source >= loans.count or pieces_of(loans)[extent.source].ndim:
            return 0
        length = pieces_of(loans)[extent.source].nbytes
    elif extent.reach > STAGED or (extent.reach > LOANED and extent.source >= map_header.records):
        return 0
    if (
        piece.index != NULL
        and cast(uint64_t, piece.axes[piece.indexed].length) > map_header.index_length
    ):
        return 0
    if extent.reach == MAPPABLE:
        most: uint64_t = map_header.records - extent.source
        return span_of(piece, highest, NULL, peer_map.records + extent.source, most)
    return fits(piece, highest, NULL, length)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def span_of(
    piece: pointer[Piece],
    highest: int64_t,
    first: p_char,
    records: pointer[DeviceAllocation],
    most: uint64_t,
) -> uint32_t:
    """Returns how many of the records it takes to hold the piece, or 0 if they do not.

    The first record's allocation starts at `first`.
    """
    length: uint64_t = 0
    for number in range(most):
        if number and not is_next_chunk(records + number - 1, records + number):
            break
        length += min(records[number].length, cast(uint64_t, INT64_MAX // 2) - length)
        if fits(piece, highest, first, length):
            return number + 1
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_next_chunk(one: pointer[DeviceAllocation], other: pointer[DeviceAllocation]) -> bint:
    if one.handle_size or other.handle_size or one.device_id.index != other.device_id.index:
        return False
    is_adjacent: bint = one.base < one.base + one.length == other.base
    return is_adjacent and not memcmp(one.handle, other.handle, sizeof(one.handle))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def lowest_of(piece: pointer[Piece], highest: int64_t) -> p_char:
    """Returns the lowest address of a piece, which has every row up to the highest."""
    lowest = piece.base
    for axis in range(0 if piece.axes == NULL else piece.ndim):
        last: int64_t = piece.axes[axis].length - 1
        if piece.index != NULL and axis == piece.indexed:
            last = highest
        lowest += min(last * piece.axes[axis].stride, 0)
    return lowest


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def highest_of(index: pointer[int64_t], length: uint64_t) -> int64_t:
    """Returns the highest row in the index, or -1 if any is negative or too large."""
    highest: int64_t = 0
    for number in range(length):
        if not 0 <= index[number] < INT64_MAX:
            return -1
        highest = max(highest, index[number])
    return highest


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def fits(piece: pointer[Piece], highest: int64_t, first: p_char, length: uint64_t) -> bint:
    if piece.index == NULL:
        return layout.lies_within(piece, first, length)
    # Every row up to the highest that the index names has to be there.
    axes = cython.declare(Axis[MAX_AXES])
    memcpy(axes, piece.axes, piece.ndim * sizeof(Axis))
    count: uint64_t = axes[piece.indexed].length
    if not count or piece.nbytes % count:
        return False
    whole = piece[0]
    nbytes: int64_t = 0
    too_large: bint = overflows(piece.nbytes // count, highest + 1, address(nbytes))
    whole.axes, whole.nbytes, axes[piece.indexed].length = axes, nbytes, highest + 1
    return not too_large and layout.lies_within(address(whole), first, length)
