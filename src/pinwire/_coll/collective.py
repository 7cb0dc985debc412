"""One call of a collective: from its arguments to a `Call`, and from that to its result."""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, size_t, sizeof
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.pinwire._codec.packed import Packed
from cython.cimports.pinwire._coll import kernels
from cython.cimports.pinwire._coll.call import (
    ALLGATHER,
    ALLGATHER_INTO,
    ALLREDUCE,
    ALLTOALL,
    ALLTOALL_INTO,
    BROADCAST,
    BROADCAST_INTO,
    GATHER,
    REDUCE,
    REDUCE_SCATTER,
    REFUSED,
    SCATTER,
    SPLIT,
    Part,
    Section,
    Signature,
)
from cython.cimports.pinwire._coll.communicator import Communicator
from cython.cimports.pinwire._coll.objects import Objects
from cython.cimports.pinwire._coll.operands import (
    NO_OP,
    READ,
    WRITTEN,
    Operands,
    mix,
    operand_at,
    piece_at,
    set_shape,
    signature_at,
)
from cython.cimports.pinwire._memory import storages
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._memory.inspection import View
from cython.cimports.pinwire._util.buffer import empty_buffer, extend_or_raise, free_buffer

from pinwire._coll import names
from pinwire._util.integers import read_integer

ZERO = cython.declare(object, 0)
SUM = cython.declare(str, "sum")
OP_NUMBERS = cython.declare(dict, names.OP_NUMBERS)


@cython.final
@cython.cclass
class Collective:
    def __init__(self, comm: Communicator, options: object) -> None:
        self.comm, self.options, self.operands = comm, options, Operands.__new__(Operands)
        self.operands.widens_halves = comm.hosts > 1

    def prepare(
        self, kind: cython.int, first: object, second: object, op: object, root: object
    ) -> cython.int:
        """Checks the arguments. `op` and `root` are read only for the kinds that have them."""
        call, comm = address(self.call), self.comm
        self.refuse()
        call.kind = kind
        if ALLREDUCE <= kind <= REDUCE_SCATTER:
            call.op = kernels.SUM if op is SUM else read_op(op)
        if kind in (REDUCE, BROADCAST_INTO, BROADCAST, GATHER, SCATTER):
            call.root = read_root(root, comm.size)
        self.operands.op = call.op
        if kind in (ALLREDUCE, REDUCE):
            self.prepare_reduction(first, second)
        elif kind == REDUCE_SCATTER:
            self.prepare_reduce_scatter(first, second)
        elif kind == BROADCAST_INTO:
            self.prepare_broadcast(first)
        elif kind == ALLGATHER_INTO:
            self.prepare_allgather(first, second)
        elif kind == ALLTOALL_INTO:
            self.prepare_alltoall(first, second)
        elif kind >= BROADCAST:
            self.prepare_objects(first)
        if comm.hosts > 1 and kind in (BROADCAST_INTO, BROADCAST):
            comm.plan_broadcast(call.root)
        fields: uint64_t = kind | (call.op + 1) << 8 | (call.root + 1) << 16
        call.hash = mix(comm.salt + fields, call.hash)
        return 0

    def refuse(self) -> cython.void:
        """Makes this the call of a rank that has refused its arguments."""
        call = address(self.call)
        call.kind, call.op, call.root, call.section_count = REFUSED, NO_OP, -1, 0
        call.hash = call.balance = 0
        call.arrays, call.storages = NULL, NULL

    def prepare_reduction(self, arrays: object, out: object) -> cython.int:
        operands = self.operands
        result = cython.declare(Signature)
        receives: bint = self.call.kind == ALLREDUCE or self.call.root == self.comm.rank
        in_place: bint = out is None or out is arrays
        use = READ | WRITTEN if receives and in_place else READ
        operands.add_structure(arrays, use, address(self.signature), "arrays")
        count = operands.count
        if receives and not in_place:
            operands.add_structure(out, WRITTEN, address(result), "out")
            if result.hash != self.signature.hash:
                raise ValueError("out must have the keys, dtypes and shapes of arrays")
        self.value = arrays if in_place else out
        return self.list_sections(count, (0 if in_place else count) if receives else -1)

    def prepare_reduce_scatter(self, array: object, out: object) -> cython.int:
        whole = cython.declare(View)
        share = cython.declare(View)
        self.operands.add_array(array, READ, address(whole), "array")
        self.operands.add_array(out, WRITTEN, address(share), "out")
        check_shares(self, address(whole), 0, "array", address(share), 1, "out")
        self.signature, self.value = signature_at(self.operands, 0)[0], out
        return self.list_sections(1, 1)

    def list_sections(self, count: cython.int, first_target: cython.int) -> cython.int:
        """Sorts the first `count` arrays by type, with their targets. -1 stands for no targets."""
        operands, call = self.operands, address(self.call)
        operands.separate()
        call.arrays, call.hash = address(self.signature), self.signature.hash
        most: size_t = min(count, cast(cython.int, kernels.LONG_COMPLEX))
        memory = self.make_tables(most * sizeof(Section) + 2 * count * sizeof(Piece))
        call.sections = cast(pointer[Section], memory)
        sources = cast(pointer[Piece], call.sections + most)
        targets: pointer[Piece] = sources + count
        listed: uint64_t = 0
        for first in range(count):
            type = operand_at(operands, first).type
            if listed >> type & 1 or not piece_at(operands, first).nbytes:
                continue
            listed |= 1 << type
            section: pointer[Section] = call.sections + call.section_count
            section[0] = Section(type, Part(sources, 0, 0), Part(targets, 0, 0))
            call.section_count += 1
            for number in range(first, count):
                if operand_at(operands, number).type == type and piece_at(operands, number).nbytes:
                    append(address(section.source), piece_at(operands, number))
                    if first_target >= 0:
                        append(address(section.target), piece_at(operands, first_target + number))
            sources += section.source.count
            targets += section.target.count
        return 0

    def prepare_broadcast(self, arrays: object) -> cython.int:
        operands, call = self.operands, address(self.call)
        is_root: bint = call.root == self.comm.rank
        use = READ if is_root else WRITTEN
        operands.add_structure(arrays, use, address(self.signature), "arrays")
        operands.separate()
        part = cast(pointer[Part], self.make_tables(sizeof(Part)))
        part[0] = Part(piece_at(operands, 0), operands.count, self.signature.nbytes)
        call.sends = part if is_root else NULL
        call.receives = NULL if is_root else part
        call.arrays, call.hash, self.value = address(self.signature), self.signature.hash, arrays
        return 0

    def prepare_allgather(self, array: object, out: object) -> cython.int:
        operands, call, size = self.operands, address(self.call), self.comm.size
        share = cython.declare(View)
        whole = cython.declare(View)
        memory = self.make_tables((size + 1) * sizeof(Part) + size * sizeof(Piece))
        parts = cast(pointer[Part], memory)
        pieces = cast(pointer[Piece], parts + size + 1)
        operands.add_array(array, READ, address(share), "array")
        self.signature = signature_at(operands, 0)[0]
        call.hash = self.signature.hash
        if isinstance(out, (list, tuple)):
            self.add_each(out, WRITTEN, NULL, "out")
            if signature_at(operands, 1 + self.comm.rank).hash != call.hash:
                raise ValueError(f"out[{self.comm.rank}] must have the dtype and shape of array")
            # Ranks may give different shapes, as long as all of them expect the same.
            for rank in range(size):
                if signature_at(operands, 1 + rank).hash != self.signature.hash:
                    call.hash = 0
            for rank in range(0 if call.hash else size):
                call.hash = mix(call.hash, signature_at(operands, 1 + rank).hash)
        else:
            operands.add_array(out, WRITTEN, address(whole), "out")
            check_shares(self, address(whole), 1, "out", address(share), 0, "array")
        self.list_each(1, operands.count - 1, parts, pieces)
        source: pointer[Piece] = piece_at(operands, 0)
        own: pointer[Piece] = pieces + self.comm.rank
        if source.base == own.base and source.axes == NULL and own.axes == NULL:
            operand_at(operands, 0).use = 0  # it is in its place already, and needs no stand-in
        operands.separate()
        self.list_each(1, operands.count - 1, parts, pieces)
        parts[size] = Part(source, 1, source.nbytes)
        call.sends, call.receives = parts + size, parts
        call.arrays, self.value = address(self.signature), out
        return 0

    def prepare_alltoall(self, arrays: object, outs: object) -> cython.int:
        call, size, rank = address(self.call), self.comm.size, self.comm.rank
        memory = self.make_tables(2 * size * (sizeof(Part) + sizeof(Piece) + sizeof(Signature)))
        parts = cast(pointer[Part], memory)
        pieces = cast(pointer[Piece], parts + 2 * size)
        signatures = cast(pointer[Signature], pieces + 2 * size)
        sent = self.add_each(arrays, READ, signatures, "arrays")
        received = self.add_each(outs, WRITTEN, signatures + size, "outs")
        self.operands.separate()
        self.list_each(0, sent, parts, pieces)
        self.list_each(sent, received, parts + size, pieces + size)
        # Each pair's term is added by its sender and taken away by its receiver.
        for other in range(size):
            call.balance += mix(signatures[other].hash, rank << 16 | other)
            call.balance -= mix(signatures[size + other].hash, other << 16 | rank)
        call.sends, call.receives, call.arrays, self.value = parts, parts + size, signatures, outs
        return 0

    def add_each(
        self, arrays: object, use: cython.int, signatures: pointer[Signature], name: str
    ) -> cython.int:
        """Adds an array for each rank, or one to be shared out. Returns how many it added."""
        operands, size = self.operands, self.comm.size
        view = cython.declare(View)
        if not isinstance(arrays, (list, tuple)):
            operands.add_array(arrays, use, address(view), name)
            if not view.ndim or view.shape[0] % size:
                raise ValueError(
                    f"{name} must be a list of {size} arrays, or one whose first axis is a "
                    f"multiple of {size}; got the shape {shape_of(address(view))}"
                )
            view.shape[0] //= size
            signatures[0] = signature_at(operands, operands.count - 1)[0]
            set_shape(signatures, view.ndim, view.shape)
            for rank in range(1, size):
                signatures[rank] = signatures[0]
            return 1
        check_length(arrays, size, name)
        for rank in range(size):
            try:
                number = operands.add_array(arrays[rank], use, address(view), name)
            except (TypeError, ValueError) as error:
                error.args = (str(error).replace(f"use {name}:", f"use {name}[{rank}]:", 1),)
                raise
            if signatures != NULL:
                signatures[rank] = signature_at(operands, number)[0]
        return size

    def list_each(
        self, first: cython.int, count: cython.int, parts: pointer[Part], pieces: pointer[Piece]
    ) -> cython.void:
        """Makes a part for each rank: of an array each, or of equal shares of a single one."""
        size = self.comm.size
        for rank in range(size):
            piece: pointer[Piece] = pieces + rank
            piece[0] = piece_at(self.operands, first + (rank if count == size else 0))[0]
            if count != size:
                piece.nbytes //= size
                step: int64_t = piece.nbytes
                if piece.axes == NULL:
                    piece.run = piece.nbytes
                else:
                    step = piece.axes[piece.ndim - 1].length // size
                    step *= piece.axes[piece.ndim - 1].stride
                piece.base += rank * step
            parts[rank] = Part(piece, 1, piece.nbytes)

    def prepare_objects(self, given: object) -> cython.int:
        kind, root, size = self.call.kind, self.call.root, self.comm.size
        is_root: bint = root == self.comm.rank
        objects = self.objects = Objects(1 if kind == BROADCAST else size, self.options)
        self.call.objects = cast(p_void, objects)
        if kind == ALLTOALL or (kind == SCATTER and is_root):
            if not isinstance(given, (list, tuple)):
                raise TypeError(
                    f"objs must be a list of {size} objects; got {type(given).__name__}"
                )
            check_length(given, size, "objs")
            for rank in range(size):
                objects.send(rank, given[rank])
        elif kind == GATHER:
            objects.send(root, given)
        elif kind in (ALLGATHER, SPLIT) or (kind == BROADCAST and is_root):
            objects.send(0, given)
        if kind == BROADCAST and is_root:
            self.value = given
        elif kind in (BROADCAST, SCATTER):
            objects.expect(root if kind == SCATTER else 0)
        elif kind != GATHER or is_root:
            for rank in range(size):
                objects.expect(rank)
        return 0

    def make_tables(self, size: size_t) -> p_char:
        self.tables.size = 0
        return extend_or_raise(address(self.tables), size)

    def watch_storages(self) -> cython.int:
        """Watches for PyTorch moving a tensor's memory, since user code runs meanwhile."""
        operands, watches = self.operands, address(self.storages)
        storages.watch([operands.first, operands.second, *(operands.holders or ())], None, watches)
        packed: Packed
        for packed in () if self.objects is None else self.objects.packed:
            storages.watch(packed.holders, packed.first, watches)
        self.call.storages = watches if watches.size else NULL
        return 0

    def finish(self) -> cython.int:
        """Follows the algorithm: writes the staged results, and lets go of the caller's arrays."""
        if self.operands.stand_ins is not None and not self.call.ending:
            if storages.have_moved(self.call.storages):
                raise ValueError("a tensor's memory was moved or freed while its collective ran")
            self.operands.write_back()
        self.operands.clear()
        if self.objects is not None:
            self.objects.packed = None
        return 0

    def take_result(self) -> object:
        objects, kind = self.objects, self.call.kind
        if objects is None or not objects.plans:
            return self.value
        if kind in (BROADCAST, SCATTER):
            return objects.take(self.call.root if kind == SCATTER else 0)
        return [objects.take(rank) for rank in range(objects.count)]

    def clear(self) -> cython.void:
        if self.operands.count:
            self.operands.clear()
        if self.objects is not None:
            self.objects = None
        if self.value is not None:
            self.value = None
        empty_buffer(address(self.tables))

    @property
    def has_ended(self) -> bool:
        """Whether a posted call has ended, and has been through `finish`."""
        return self.is_finished

    @property
    def ending(self) -> int:
        return self.call.ending

    def result(self) -> object:
        """Returns the result of a posted call whose ending is DONE. It is built only once."""
        if self.error is not None:
            raise type(self.error)(*self.error.args)
        self.value, self.objects = self.take_result(), None
        return self.value

    def __dealloc__(self) -> None:
        free_buffer(address(self.tables))
        free_buffer(address(self.storages))


@cython.cfunc
@cython.exceptval(-1, check=False)
def read_op(op: object) -> cython.int:
    number = OP_NUMBERS.get(op) if type(op) is str else None
    return names.op_number(op) if number is None else number


@cython.cfunc
@cython.exceptval(-1, check=False)
def read_root(root: object, size: cython.int) -> cython.int:
    if root is ZERO:
        return 0
    if type(root) is not int:
        root = read_integer(root, "root")
    if not 0 <= root < size:
        raise ValueError(f"root must be a rank from 0 to {size - 1}; got {root}")
    return root


@cython.cfunc
@cython.exceptval(-1, check=False)
def check_length(items: object, size: cython.int, name: str) -> cython.int:
    if len(items) != size:
        raise ValueError(f"{name} must have an item for each of the {size} ranks; got {len(items)}")
    return 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def check_shares(
    collective: Collective,
    whole: pointer[View],
    whole_number: cython.int,
    whole_name: str,
    share: pointer[View],
    share_number: cython.int,
    share_name: str,
) -> cython.int:
    """Checks that one array is a share for each rank, stacked or joined along the first axis."""
    size = collective.comm.size
    wanted = signature_at(collective.operands, share_number).hash
    found: Signature = signature_at(collective.operands, whole_number)[0]
    length: int64_t = whole.shape[0] if whole.ndim else -1
    if length == size:
        set_shape(address(found), whole.ndim - 1, address(whole.shape[1]))
        if found.hash == wanted:
            return 0
    if length >= 0 and length % size == 0:
        whole.shape[0] //= size
        set_shape(address(found), whole.ndim, whole.shape)
        whole.shape[0] = length
        if found.hash == wanted:
            return 0
    raise ValueError(
        f"{whole_name} must have the dtype of {share_name}, and hold {size} of it along its first "
        f"axis; got the shapes {shape_of(whole)} and {shape_of(share)}"
    )


@cython.cfunc
def shape_of(view: pointer[View]) -> tuple:
    return tuple([view.shape[axis] for axis in range(view.ndim)])


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def append(part: pointer[Part], piece: pointer[Piece]) -> cython.void:
    part.pieces[part.count] = piece[0]
    part.count += 1
    part.nbytes += piece.nbytes
