"""The collectives of objects. These move in three steps: the sizes, the headers, and the payloads.

A header is enough to allocate a message's arrays without the GIL, so each payload lands in its
final place, as it does on a connection.
"""

import cython
from cython import NULL, address, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdlib import calloc, free, malloc
from cython.cimports.libc.string import memset
from cython.cimports.pinwire._codec import device_alloc, pack, staging, unpack
from cython.cimports.pinwire._codec.packed import Packed
from cython.cimports.pinwire._codec.scatter_plan import AS_SENT, ScatterPlan
from cython.cimports.pinwire._coll import movement
from cython.cimports.pinwire._coll.call import (
    ALLGATHER,
    BROADCAST,
    DONE,
    MALFORMED,
    NO_MEMORY,
    SPLIT,
    TOO_LARGE,
    Call,
    Part,
)
from cython.cimports.pinwire._coll.communicator import Communicator
from cython.cimports.pinwire._coll.objects import ObjectMessage
from cython.cimports.pinwire._coll.shm.copy import ALL_TO_ALL, EACH_TO_EACH, ONE_TO_ALL
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._memory.device import device_arrays
from cython.cimports.pinwire._protocol import op as protocol
from cython.cimports.pinwire._protocol.op import Envelope, Op, header_of
from cython.cimports.pinwire._protocol.wire import MAX_HEADER

from pinwire._codec.unpack import MalformedError
from pinwire._memory.device import allocators
from pinwire.errors import ProtocolError


@cython.final
@cython.cclass
class Objects:
    def __init__(self, count: cython.int, options: object) -> None:
        self.count, self.packed, self.plans, self.kept = count, [], [], []
        self.may_pickle, self.max_bytes = options.allow_pickle, options.max_message_bytes
        self.uses_gdrcopy = options.gdrcopy
        self.entries = cast(pointer[ObjectMessage], calloc(2 * count, sizeof(ObjectMessage)))
        self.parts = cast(pointer[Part], calloc(2 * count, sizeof(Part)))
        if self.entries == NULL or self.parts == NULL:
            raise MemoryError(f"cannot allocate a table for {count} messages")

    def send(self, position: cython.int, value: object) -> cython.int:
        packed: Packed = Packed.__new__(Packed)
        pack.pack(packed, value, self.may_pickle, None)
        if packed.on_device:
            device_arrays.wait_for_streams(packed.holders or [packed.first], None)
            for number in range(packed.count):
                if staging.arrays_of(packed)[number].device:
                    packed.mark_staged(number)
            if packed.to_stage is not None:
                staging.snapshot(packed)
        self.packed.append(packed)
        entry: pointer[ObjectMessage] = self.entries + position
        entry.owner = cast(p_void, packed)
        entry.sizes[0], entry.sizes[1] = packed.header.size, packed.nbytes
        return 0

    def expect(self, position: cython.int) -> cython.int:
        plan: ScatterPlan = ScatterPlan.__new__(ScatterPlan)
        plan.max_allocated = self.max_bytes
        self.plans.append(plan)
        self.entries[self.count + position].owner = cast(p_void, plan)
        return 0

    def take(self, position: cython.int) -> object:
        """Builds the object that has arrived from that position."""
        entry: pointer[ObjectMessage] = self.entries + self.count + position
        plan = cast(ScatterPlan, entry.owner)
        if plan.message.has_device_arrays and not plan.has_given:
            plan.device = AS_SENT
            header: bytes = header_of(entry.envelope)[: entry.sizes[0]]
            requests = device_alloc.requests_in(header, device_alloc.wanted_entries(plan), AS_SENT)
            plan.made = allocate(requests)
            plan.given.size = 0
            device_alloc.list_pieces(plan.made, plan.message.count, address(plan.given))
            plan.has_given = True
            device_alloc.finish(plan, self.uses_gdrcopy)
        try:
            return unpack.unpack(plan, Packed.__new__(Packed), self.may_pickle, self.kept)
        except MalformedError:
            raise ProtocolError("a rank has sent a structure that makes no sense") from None

    def __dealloc__(self) -> None:
        for position in range(2 * self.count if self.entries != NULL else 0):
            free(self.entries[position].envelope)
        free(self.entries)
        free(self.parts)


@cython.cfunc
def allocate(requests: dict) -> dict:
    """Allocates device arrays, and waits until earlier work has finished with their memory."""
    made, streams = allocators.allocate(requests)
    for backend, stream in streams:
        backend.wait_for_stream(stream, None)
    return made


def move(comm: Communicator, call: pointer[Call]) -> cython.int:
    count = cast(Objects, call.objects).count
    entries, parts = cast(Objects, call.objects).entries, cast(Objects, call.objects).parts
    pattern: cython.int = EACH_TO_EACH
    if call.kind == BROADCAST:
        pattern = ONE_TO_ALL
    elif call.kind == ALLGATHER or call.kind == SPLIT:
        pattern = ALL_TO_ALL
    for step in range(3):
        for position in range(2 * count):
            entry: pointer[ObjectMessage] = entries + position
            if entry.owner == NULL:
                continue
            ending: cython.int = DONE
            if step == 0:
                set_flat(parts + position, entry, cast(p_char, entry.sizes), sizeof(entry.sizes))
            elif position < count:
                describe_send(parts + position, entry, step == 1)
            else:
                ending = make_room(parts + position, entry, step == 1)
            if ending:
                return ending
        ending = movement.move(comm, pattern, call.root, parts, parts + count)
        if ending:
            return ending
    return DONE


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def describe_send(
    part: pointer[Part], entry: pointer[ObjectMessage], is_header: cython.bint
) -> cython.void:
    if is_header:
        set_flat(part, entry, cast(Packed, entry.owner).header.data, entry.sizes[0])
    else:
        pieces = cast(Packed, entry.owner).pieces
        part[0] = Part(
            cast(pointer[Piece], pieces.data), pieces.size // sizeof(Piece), entry.sizes[1]
        )


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def make_room(
    part: pointer[Part], entry: pointer[ObjectMessage], is_header: cython.bint
) -> cython.int:
    if is_header:
        if entry.sizes[0] > MAX_HEADER:
            return MALFORMED
        entry.envelope = cast(pointer[Envelope], malloc(sizeof(Envelope) + entry.sizes[0]))
        if entry.envelope == NULL:
            return NO_MEMORY
        memset(entry.envelope, 0, sizeof(Envelope))
        entry.envelope.header_size, entry.envelope.nbytes = entry.sizes[0], entry.sizes[1]
        set_flat(part, entry, header_of(entry.envelope), entry.sizes[0])
        return DONE
    op = cython.declare(Op)
    error = cast(ScatterPlan, entry.owner).place(address(op), entry.envelope, 0)
    if error == protocol.TOO_LARGE:
        return TOO_LARGE
    if error:
        return NO_MEMORY if error == protocol.NO_MEMORY else MALFORMED
    count: uint64_t = cast(ScatterPlan, entry.owner).message.count + 1
    part[0] = Part(op.cursor.first, count, entry.sizes[1])
    return DONE


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def set_flat(
    part: pointer[Part], entry: pointer[ObjectMessage], data: p_char, size: uint64_t
) -> cython.void:
    layout.set_flat(address(entry.piece), data, size)
    part[0] = Part(address(entry.piece), 1, size)
