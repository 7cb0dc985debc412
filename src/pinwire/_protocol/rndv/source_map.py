"""Writes and checks charts. The .pxd gives the format."""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import INT64_MAX, int64_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import MOST_AXES, Axis, Piece, overflows
from cython.cimports.pinwire._memory.host.imported import Bundle, pieces_of
from cython.cimports.pinwire._protocol.rndv.source_map import (
    LOANED,
    MAPPABLE,
    MIXED,
    PRIVATE,
    STAGED,
    STREAMED,
    UNSHARED,
    Chart,
    Legend,
    Record,
    Sources,
    Stretch,
)
from cython.cimports.pinwire._util.buffer import Buffer, extend


def write(
    meta: pointer[Buffer], pieces: pointer[Piece], count: uint64_t, sources: pointer[Sources]
) -> bint:
    """Appends a chart of the pieces. False without memory."""
    start = meta.size
    records_size, index_size = sources.record_count * sizeof(Record), 8 * sources.index_length
    place = extend(meta, sizeof(Legend) + records_size + index_size)
    if place == NULL:
        return False
    if records_size:
        memcpy(place + sizeof(Legend), sources.records, records_size)
    if index_size:
        memcpy(place + sizeof(Legend) + records_size, sources.index, index_size)
    sources.highest = highest_of(sources.index, sources.index_length)
    legend = Legend(sources.record_count, 0, sources.index_length)
    for number in range(count):
        piece: pointer[Piece] = pieces + number
        written: cython.int
        if not piece.nbytes:
            continue
        if piece.device:
            written = write_device_piece(meta, piece, sources)
        elif sources.loans != NULL:
            written = write_stretch(meta, piece, LOANED, number, sources.loans[number].base)
        else:
            written = write_stretch(meta, piece, PRIVATE if sources.for_cma else STREAMED, 0, NULL)
        if not written:
            return False
        legend.stretches += written
    cast(pointer[Legend], meta.data + start)[0] = legend
    return True


def write_device_piece(
    meta: pointer[Buffer], piece: pointer[Piece], sources: pointer[Sources]
) -> cython.int:
    """Returns the number of stretches: contiguous memory is cut where its allocations end."""
    number = find_record(sources, piece.device, piece.base)
    if number < 0:
        return write_unmapped(meta, piece, sources)
    record: pointer[Record] = sources.records + number
    base = cast(p_char, record.base)
    if piece.axes != NULL:
        if record.handle_size != UNSHARED and fits(piece, sources.highest, base, record.length):
            return write_stretch(meta, piece, MAPPABLE, number, base)
        return write_unmapped(meta, piece, sources)
    part: Piece = piece[0]
    left: uint64_t = piece.nbytes
    count: cython.int = 0
    while left:
        record = sources.records + number
        part.nbytes = part.run = min(left, record.base + record.length - cast(uint64_t, part.base))
        if record.handle_size == UNSHARED:
            if not write_unmapped(meta, address(part), sources):
                return 0
        elif not write_stretch(meta, address(part), MAPPABLE, number, cast(p_char, record.base)):
            return 0
        part.base += part.nbytes
        left -= part.nbytes
        count += 1
        number = find_record(sources, piece.device, part.base) if left else 0
        if number < 0:
            part.nbytes = part.run = left
            return count + 1 if write_unmapped(meta, address(part), sources) else 0
    return count


def write_unmapped(meta: pointer[Buffer], piece: pointer[Piece], sources: pointer[Sources]) -> bint:
    number: int64_t = sources.record_count - 1
    while number >= 0 and sources.records[number].is_staging:
        if cast(cython.int, sources.records[number].home.index) == piece.device:
            return write_stretch(meta, piece, STAGED, number, NULL)
        number -= 1
    return write_stretch(meta, piece, STREAMED, 0, NULL)


def write_stretch(
    meta: pointer[Buffer],
    piece: pointer[Piece],
    reach: cython.int,
    source: uint64_t,
    origin: p_char,
) -> bint:
    opaque: bint = reach in (STREAMED, STAGED)
    ndim: cython.int = 0 if opaque else piece.ndim
    stretch = cast(pointer[Stretch], extend(meta, sizeof(Stretch) + ndim * sizeof(Axis)))
    if stretch == NULL:
        return False
    stretch[0] = Stretch(reach, ndim, 0, 0, source, 0, piece.nbytes, piece.nbytes)
    if not opaque:
        stretch.address, stretch.run = piece.base - origin, piece.run
        stretch.indexed = 0 if piece.index == NULL else piece.indexed + 1
    if ndim:  # otherwise `axes` may be NULL
        memcpy(stretch + 1, piece.axes, ndim * sizeof(Axis))
    return True


def find_record(sources: pointer[Sources], device: cython.int, place: p_char) -> int64_t:
    wanted = cast(uint64_t, place)
    low: int64_t = 0
    high: int64_t = sources.record_count
    while low < high:
        middle: int64_t = (low + high) // 2
        record: pointer[Record] = sources.records + middle
        index: cython.int = record.home.index
        if record.is_staging or index > device or (index == device and record.base > wanted):
            high = middle
        elif index < device or wanted - record.base >= record.length:
            low = middle + 1
        else:
            return middle
    return -1


def record_in(data: p_char, number: uint64_t) -> pointer[Record]:
    """Of a chart that this side wrote. NULL if there is no such record."""
    if number >= cast(pointer[Legend], data).records:
        return NULL
    return cast(pointer[Record], data + sizeof(Legend)) + number


def read(
    chart: pointer[Chart],
    data: p_char,
    size: uint64_t,
    nbytes: uint64_t,
    loans: pointer[Bundle],
    memory: pointer[Buffer],
) -> cython.int:
    """Returns 0, EPROTO or ENOMEM. A piece in a record has the offset there as its base."""
    if size < sizeof(Legend):
        return errno.EPROTO
    legend = cast(pointer[Legend], data)
    end = data + size
    fixed: uint64_t = sizeof(Legend) + legend.records * sizeof(Record)
    if (
        legend.index_length > size
        or fixed + 8 * legend.index_length + legend.stretches * sizeof(Stretch) > size
    ):
        return errno.EPROTO
    chart.records = cast(pointer[Record], legend + 1)
    index = cast(pointer[int64_t], data + fixed)
    highest = highest_of(index, legend.index_length)
    if highest < 0:
        return errno.EPROTO
    pieces = cast(
        pointer[Piece], extend(memory, legend.stretches * (sizeof(Piece) + sizeof(p_void)))
    )
    if pieces == NULL:
        return errno.ENOMEM
    chart.stretches = cast(pointer[pointer[Stretch]], pieces + legend.stretches)
    data = cast(p_char, index + legend.index_length)
    for number in range(legend.stretches):
        stretch = chart.stretches[number] = cast(pointer[Stretch], data)
        if cast(uint64_t, end - data) < sizeof(Stretch) or stretch.ndim > MOST_AXES:
            return errno.EPROTO
        data += sizeof(Stretch) + stretch.ndim * sizeof(Axis)
        if data > end or stretch.nbytes > nbytes or stretch.indexed > stretch.ndim:
            return errno.EPROTO
        piece: pointer[Piece] = pieces + number
        layout.set_flat(piece, cast(p_char, stretch.address), stretch.nbytes)
        piece.run, piece.ndim = stretch.run, stretch.ndim
        if stretch.ndim:
            piece.axes = cast(pointer[Axis], stretch + 1)
        if stretch.indexed:
            piece.index, piece.indexed = index, stretch.indexed - 1
        if not is_sound(chart, legend, stretch, piece, highest, loans):
            return errno.EPROTO
        if stretch.reach == LOANED:
            piece.base = pieces_of(loans)[stretch.source].base + stretch.address
        chart.reach = stretch.reach if number == 0 or chart.reach == stretch.reach else MIXED
        nbytes -= stretch.nbytes
    if nbytes or data != end or not legend.stretches:
        return errno.EPROTO
    chart.pieces = pieces
    return 0


def is_sound(
    chart: pointer[Chart],
    legend: pointer[Legend],
    stretch: pointer[Stretch],
    piece: pointer[Piece],
    highest: int64_t,
    loans: pointer[Bundle],
) -> bint:
    """Whether the piece makes sense, and stays inside what it is said to lie in."""
    length: uint64_t = INT64_MAX // 2
    if stretch.reach == LOANED:
        if loans == NULL or stretch.source >= loans.count or pieces_of(loans)[stretch.source].ndim:
            return False
        length = pieces_of(loans)[stretch.source].nbytes
    elif stretch.reach > LOANED:
        if stretch.reach > STAGED or stretch.source >= legend.records:
            return False
        if stretch.reach == MAPPABLE:
            length = min(length, chart.records[stretch.source].length)
    if (
        piece.index != NULL
        and cast(uint64_t, piece.axes[piece.indexed].length) > legend.index_length
    ):
        return False
    return fits(piece, highest, NULL, length)


def highest_of(index: pointer[int64_t], length: uint64_t) -> int64_t:
    """-1 if any is out of all range."""
    highest: int64_t = 0
    for number in range(length):
        if not 0 <= index[number] < INT64_MAX:
            return -1
        highest = max(highest, index[number])
    return highest


def fits(piece: pointer[Piece], highest: int64_t, first: p_char, length: uint64_t) -> bint:
    if piece.index == NULL:
        return layout.lies_within(piece, first, length)
    # Every row up to the highest that the index names has to be there.
    axes = cython.declare(Axis[MOST_AXES])
    memcpy(axes, piece.axes, piece.ndim * sizeof(Axis))
    count: uint64_t = axes[piece.indexed].length
    if not count or piece.nbytes % count:
        return False
    whole = piece[0]
    nbytes: int64_t = 0
    too_large: bint = overflows(piece.nbytes // count, highest + 1, address(nbytes))
    whole.axes, whole.nbytes, axes[piece.indexed].length = axes, nbytes, highest + 1
    return not too_large and layout.lies_within(address(whole), first, length)
