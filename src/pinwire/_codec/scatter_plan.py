"""Decides, without the GIL, where each array of a message goes: into the target, or new memory."""

import cython
from cython import NULL, address, bint, cast, p_void, pointer, sizeof
from cython.cimports.libc.stdint import int32_t, int64_t, uint64_t
from cython.cimports.libc.string import memset
from cython.cimports.pinwire._codec.header import REQUIRED, UNMATCHED, ArrayInfo, agree, read_table
from cython.cimports.pinwire._codec.key_hash import same_hash
from cython.cimports.pinwire._codec.packed import Packed
from cython.cimports.pinwire._codec.scatter_plan import SMALL_ARRAY, SMALL_MESSAGE
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._memory.device.copiers import NEURON, Copier
from cython.cimports.pinwire._memory.host import recv_pool
from cython.cimports.pinwire._memory.host.imported import pieces_of
from cython.cimports.pinwire._memory.host.recv_pool import Block
from cython.cimports.pinwire._memory.inspection import BYTES, NUMPY_SCALAR
from cython.cimports.pinwire._protocol.op import (
    MALFORMED,
    MISMATCH,
    NO_DEVICE_TARGET,
    NO_MEMORY,
    OK,
    TOO_LARGE,
    Envelope,
    Op,
    arrays_size,
    header_of,
)
from cython.cimports.pinwire._protocol.wire import LENT
from cython.cimports.pinwire._util.buffer import (
    empty_buffer,
    extend,
    extend_or_raise,
    free_buffer,
)


def place(op: pointer[Op], envelope: pointer[Envelope], max_kept: uint64_t) -> cython.int:
    """The callback by which the protocol asks where a matched message's payload goes."""
    return cast(ScatterPlan, op.recv.context).place(op, envelope, max_kept)


@cython.final
@cython.cclass
class ScatterPlan:
    def set_target(self, target: Packed, partial: bint) -> cython.int:
        if read_table(address(self.target), target.header.data, target.header.size):
            raise MemoryError(f"cannot allocate a table for {target.count} arrays")
        self.target_pieces = cast(pointer[Piece], target.pieces.data) + self.target.is_structure
        self.partial, self.target_on_device = partial, target.on_device
        if self.target.count < 2:
            return 0
        # Index the entries by key hash, for a message that has them in another order.
        size: uint64_t = 2 * self.target.count
        slots = cast(pointer[int32_t], extend_or_raise(address(self.index), 4 * size))
        memset(slots, -1, 4 * size)
        for number in range(self.target.count):
            slot: uint64_t = self.target.leaves[number].entry.key_hash.low % size
            while slots[slot] >= 0:
                slot = (slot + 1) % size
            slots[slot] = number
        return 0

    def place(self, op: pointer[Op], envelope: pointer[Envelope], max_kept: uint64_t) -> cython.int:
        self.release_blocks()
        nbytes = envelope.nbytes
        self.views, self.direct = envelope.bundle if envelope.viewed else NULL, envelope.at_sender
        # The bundle of a mapped payload is freed before the message is unpacked.
        self.bundle = NULL if envelope.flags & LENT else envelope.bundle
        self.has_given = self.given_for and self.given_for == envelope.node.order
        op.on_device = False
        error = read_table(address(self.message), header_of(envelope), arrays_size(envelope))
        if error or self.message.nbytes != nbytes:
            return error or MALFORMED
        if (self.message.views or self.views != NULL) and not self.has_its_views():
            return MALFORMED
        self.fits = self.target_pieces != NULL and self.match()
        mismatch: bint = self.target_pieces != NULL and not self.fits
        if mismatch and nbytes > max_kept:
            return MISMATCH
        op.bounced = self.message.has_device_arrays or self.target_on_device
        for number in range(self.message.count if self.device > 0 else 0):
            op.bounced |= self.wants_device(number)
        # A payload that has already arrived in host memory is exempt from max_allocated.
        passing: bint = self.target_on_device and not self.direct
        error = self.lay_out(nbytes if mismatch or passing else self.max_allocated, op.bounced)
        if error:
            self.release_blocks()
            return error
        self.touched |= self.fits
        layout.start(address(op.cursor), self.pieces)
        for number in range(self.message.count if op.bounced else 0):
            op.on_device |= self.pieces[number + 1].device != 0
        return OK

    def wants_device(self, number: uint64_t) -> bint:
        """Returns whether the entry is a new array that may belong on a device."""
        leaf: pointer[ArrayInfo] = self.message.leaves + number
        if not self.device or leaf.entry.source != number or (self.fits and leaf.partner >= 0):
            return False
        if leaf.array_header.kind >= BYTES or leaf.array_header.kind == NUMPY_SCALAR:
            return False
        if leaf.device_id == NULL:
            return self.device > 0 and leaf.entry.role != UNMATCHED
        return self.device > 0 or leaf.device_id.kind != NEURON

    def has_its_views(self) -> bint:
        if self.views == NULL or self.views.count != self.message.views or self.views.is_unmapped:
            return False
        for number in range(self.message.count):
            leaf: pointer[ArrayInfo] = self.message.leaves + number
            if leaf.view >= 0 and pieces_of(self.views)[leaf.view].nbytes != leaf.nbytes:
                return False
        return True

    def match(self) -> bint:
        """Pairs the message's arrays with the target's, and returns whether the message fits.

        It goes on after a mismatch, so that the error can list every difference.
        """
        targets = self.target.leaves
        for number in range(self.target.count):
            targets[number].partner = targets[number].filled_from = -1
        fits: bint = True
        paired: uint64_t = 0
        for number in range(self.message.count):
            leaf: pointer[ArrayInfo] = self.message.leaves + number
            partner = -1 if leaf.entry.role == UNMATCHED else self.find_target(number)
            if partner < 0 or targets[partner].partner >= 0:
                fits &= leaf.entry.role != REQUIRED
                continue
            leaf.partner, targets[partner].partner = partner, number
            paired += 1
            # Memory that appears twice in the target cannot receive two different arrays.
            shared: pointer[ArrayInfo] = targets + targets[partner].entry.source
            if shared.filled_from < 0:
                shared.filled_from = leaf.entry.source
            fits &= shared.filled_from == leaf.entry.source
            fits &= agree(leaf, targets + partner, self.partial)
        return fits and paired == self.target.count

    def find_target(self, number: uint64_t) -> int64_t:
        wanted = self.message.leaves[number].entry.key_hash
        targets = self.target.leaves
        if number < self.target.count and same_hash(targets[number].entry.key_hash, wanted):
            return number
        if self.target.count < 2:
            return 0 if self.target.count and same_hash(targets[0].entry.key_hash, wanted) else -1
        slots, size = cast(pointer[int32_t], self.index.data), self.index.size // 4
        slot: uint64_t = wanted.low % size
        while slots[slot] >= 0 and not same_hash(targets[slots[slot]].entry.key_hash, wanted):
            slot = (slot + 1) % size
        return slots[slot]

    def lay_out(self, most: uint64_t, may_want_devices: bint) -> cython.int:
        count: uint64_t = self.message.count
        leaves = self.message.leaves
        allocated: uint64_t = self.message.skeleton_size
        scratch_size: uint64_t = allocated
        needy: bint = False
        for number in range(count):
            needy |= may_want_devices and not self.has_given and self.wants_device(number)
            if self.needs_memory(number):
                allocated += leaves[number].nbytes
                scratch_size += leaves[number].nbytes if self.in_scratch(leaves + number) else 0
        if allocated > most:
            return TOO_LARGE
        if needy:
            return NO_DEVICE_TARGET
        self.memory.size = self.scratch.size = 0
        size = (count + 1) * (sizeof(Piece) + sizeof(p_void))
        self.pieces = cast(pointer[Piece], extend(address(self.memory), size))
        scratch = extend(address(self.scratch), scratch_size)
        if self.pieces == NULL or scratch == NULL:
            return NO_MEMORY
        self.blocks = cast(pointer[pointer[Block]], self.pieces + count + 1)
        layout.set_flat(self.pieces, scratch, self.message.skeleton_size)
        scratch += self.message.skeleton_size
        for number in range(count):
            leaf: pointer[ArrayInfo] = leaves + number
            piece: pointer[Piece] = self.pieces + number + 1
            self.blocks[number], self.block_count = NULL, number + 1
            if leaf.entry.source != number or leaf.view >= 0:
                layout.set_flat(piece, NULL, 0)
            elif not self.needs_memory(number):
                piece[0] = self.target_pieces[leaf.partner]
                piece.nbytes = leaf.nbytes
            elif self.direct and self.is_given(number):
                piece[0] = cast(pointer[Piece], self.given.data)[number]
            elif self.in_scratch(leaf):
                layout.set_flat(piece, scratch, leaf.nbytes)
                scratch += leaf.nbytes
            else:
                self.blocks[number] = recv_pool.allocate(leaf.nbytes)
                if self.blocks[number] == NULL:
                    return NO_MEMORY
                layout.set_flat(piece, self.blocks[number].data, leaf.nbytes)
        return OK

    def needs_memory(self, number: uint64_t) -> bint:
        leaf: pointer[ArrayInfo] = self.message.leaves + number
        in_payload: bint = leaf.entry.source == number and leaf.view < 0
        return in_payload and not self.goes_to_target(leaf)

    def goes_to_target(self, leaf: pointer[ArrayInfo]) -> bint:
        if not self.fits or leaf.partner < 0:
            return False
        return self.direct or not self.target_pieces[leaf.partner].device

    def is_given(self, number: uint64_t) -> bint:
        return self.has_given and cast(pointer[Piece], self.given.data)[number].device != 0

    def in_scratch(self, leaf: pointer[ArrayInfo]) -> bint:
        return self.message.nbytes <= SMALL_MESSAGE or leaf.nbytes <= SMALL_ARRAY

    def copy_rest(self, copier: Copier) -> cython.void:
        """Fills the arrays of the target that the payload was not written to directly.

        Their bytes are in a zero-copy view, in host memory on their way to a device, or in a tied
        array that was sent only once. `copier` is None if everything is on the host.
        """
        for number in range(self.message.count):
            leaf: pointer[ArrayInfo] = self.message.leaves + number
            original: pointer[ArrayInfo] = self.message.leaves + leaf.entry.source
            if leaf.partner < 0 or (
                leaf == original and leaf.view < 0 and self.goes_to_target(leaf)
            ):
                continue
            if leaf != original and original.partner >= 0:
                own = self.target.leaves[leaf.partner].entry.source
                if self.target.leaves[original.partner].entry.source == own:
                    continue
            source = self.pieces + leaf.entry.source + 1
            if original.view >= 0:
                source = pieces_of(self.views) + original.view
            if copier is None:
                layout.copy_piece(self.target_pieces + leaf.partner, source)
            else:
                copier.copy_piece(self.target_pieces + leaf.partner, source)

    def release_blocks(self) -> cython.void:
        for number in range(self.block_count):
            if self.blocks[number] != NULL:
                recv_pool.release(self.blocks[number])
        self.block_count = 0

    def clear(self) -> cython.void:
        self.release_blocks()
        self.target_pieces, self.bundle, self.fits, self.touched = NULL, NULL, False, False
        self.target_on_device = self.has_given = self.given_for = 0
        empty_buffer(address(self.given))
        empty_buffer(address(self.message.memory))
        empty_buffer(address(self.target.memory))
        empty_buffer(address(self.memory))
        empty_buffer(address(self.scratch))
        empty_buffer(address(self.index))

    def __dealloc__(self) -> None:
        self.release_blocks()
        free_buffer(address(self.message.memory))
        free_buffer(address(self.target.memory))
        free_buffer(address(self.memory))
        free_buffer(address(self.scratch))
        free_buffer(address(self.index))
        free_buffer(address(self.given))
