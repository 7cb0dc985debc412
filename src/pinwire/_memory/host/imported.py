"""Maps arrays that lie in a peer's arenas. They stay valid even if the peer exits."""

from __future__ import annotations

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import UINT64_MAX, int64_t, uint32_t, uint64_t
from cython.cimports.libc.stdlib import calloc, free, malloc
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import Mutex, add, lock, unlock
from cython.cimports.pinwire._linux.memfd import map_sealed
from cython.cimports.pinwire._linux.syscalls import pthread_atfork
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Axis, Piece
from cython.cimports.pinwire._memory.cache import mappings
from cython.cimports.pinwire._memory.cache.mappings import Key, Mapping, Opener
from cython.cimports.pinwire._memory.host import pinning
from cython.cimports.pinwire._memory.host.arenas import (
    HEADER_SIZE,
    NO_WORD,
    WORDS,
    Header,
    wake_pool,
)
from cython.cimports.pinwire._memory.host.imported import (
    MAX_MAPPED,
    MAX_SOURCES,
    Borrowed,
    Bundle,
    Imports,
    LoanTerms,
    PeerArena,
)
from cython.cimports.pinwire._util.buffer import extend, free_buffer
from cython.cimports.posix import mman
from cython.cimports.posix.unistd import pread, pwrite

LARGEST = cython.declare(uint64_t, 2**61)

guard = cython.declare(Mutex)
first_viewed = cython.declare(pointer[Borrowed], NULL)


def add_source(imports: pointer[Imports], key: pointer[Key], fd: cython.int) -> cython.int:
    """Records a peer's arena. Returns 0, ENOMEM, or EPROTO for an invalid key or too many.

    It takes ownership of the descriptor only if it returns 0.
    """
    if not HEADER_SIZE < key.length < LARGEST or key.base > UINT64_MAX - key.length:
        return errno.EPROTO
    if imports.sources.size >= MAX_SOURCES * sizeof(PeerArena):
        return errno.EPROTO
    if imports.cache == NULL:
        imports.cache = mappings.new_cache(MAX_MAPPED, UINT64_MAX)
    source = cast(pointer[PeerArena], extend(address(imports.sources), sizeof(PeerArena)))
    if source == NULL:
        return errno.ENOMEM
    source.key, source.fd = key[0], fd
    if imports.cache == NULL:
        imports.sources.size -= sizeof(PeerArena)
        return errno.ENOMEM
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def find_source(imports: pointer[Imports], generation: uint64_t) -> pointer[PeerArena]:
    sources = cast(pointer[PeerArena], imports.sources.data)
    for index in range(imports.sources.size // sizeof(PeerArena)):
        if sources[index].key.generation == generation:
            return sources + index
    return NULL


def remove_source(imports: pointer[Imports], generation: uint64_t) -> cython.void:
    source = find_source(imports, generation)
    if source != NULL:
        mappings.forget(imports.cache, source.key.device, source.key.base, generation)
        fork.close_tracked(source.fd)
        imports.sources.size -= sizeof(PeerArena)
        source[0] = cast(pointer[PeerArena], imports.sources.data + imports.sources.size)[0]


def close_imports(imports: pointer[Imports]) -> cython.void:
    for index in range(imports.sources.size // sizeof(PeerArena)):
        fork.close_tracked(cast(pointer[PeerArena], imports.sources.data)[index].fd)
    free_buffer(address(imports.sources))
    if imports.cache != NULL:
        mappings.close_cache(imports.cache)
        imports.cache = NULL


def borrow(
    imports: pointer[Imports],
    generation: uint64_t,
    terms: LoanTerms,
    piece: pointer[Piece],
    bundle: pointer[pointer[Bundle]],
) -> cython.int:
    """Adds a piece to the bundle. Its base is an arena offset. Returns 0, ENOMEM or EPROTO."""
    source, word = find_source(imports, generation), terms.word
    if source == NULL or (word >= WORDS and word != NO_WORD):
        return errno.EPROTO
    first = cast(p_char, cast(uint64_t, HEADER_SIZE))
    if not layout.lies_within(piece, first, source.key.length - HEADER_SIZE):
        return errno.EPROTO
    if bundle[0] != NULL and bundle[0].nbytes + piece.nbytes >= LARGEST:
        return errno.EPROTO
    opener = Opener(open_arena, close_arena, source)
    mapping: pointer[Mapping] = NULL
    error = mappings.acquire(imports.cache, address(source.key), address(opener), address(mapping))
    if error and error != errno.ENOMEM:
        return errno.EPROTO
    if error and terms.must_map:
        return error
    # If there is no address space to map the arena, an array meant as a view is copied out with
    # pread, and any other payload has to be streamed.
    low: int64_t = 0
    copied: uint64_t = 0
    if error and word != NO_WORD:
        copied = layout.extent_of(piece, address(low))
    axes_size = piece.ndim * sizeof(Axis)
    borrowed = cast(pointer[Borrowed], malloc(sizeof(Borrowed) + axes_size + 64 + copied))
    if borrowed != NULL:
        borrowed.mapping = NULL if error else mapping
        borrowed.terms, borrowed.arena = terms, generation
        borrowed.references, borrowed.generation, borrowed.seen = 1, fork.generation, False
        borrowed.piece = piece[0]
        borrowed.piece.axes = cast(pointer[Axis], borrowed + 1) if piece.ndim else NULL
        memcpy(borrowed + 1, piece.axes, axes_size)
        offset = cast(uint64_t, piece.base)
        copy: p_char = cast(p_char, borrowed + 1) + axes_size
        copy += (offset + low - cast(uint64_t, copy)) % 64  # aligned as the original is
        borrowed.piece.base = copy - low if error else mapping.address + offset
        if read_all(source.fd, copy, copied, offset + low) and add_to(bundle, borrowed):
            if error and word == NO_WORD:
                bundle[0].is_unmapped = True
            if copied and not terms.is_provisional:
                return_unmapped(source.fd, word)
            return 0
    free(borrowed)
    if not error:
        mappings.release(mapping)
    return errno.ENOMEM


def confirm(imports: pointer[Imports], bundle: pointer[Bundle]) -> cython.void:
    """Makes the bundle's provisional loans count, now that its message has been taken."""
    for index in range(bundle.count):
        borrowed: pointer[Borrowed] = cast(pointer[pointer[Borrowed]], bundle.items.data)[index]
        if borrowed.terms.is_provisional and borrowed.mapping == NULL:
            source = find_source(imports, borrowed.arena)
            if source != NULL and borrowed.terms.word != NO_WORD:
                return_unmapped(source.fd, borrowed.terms.word)
        borrowed.terms.is_provisional = False


def add_descriptor(bundle: pointer[pointer[Bundle]], fd: cython.int) -> bint:
    """Gives the bundle a descriptor to own. Returns False if out of memory."""
    if bundle[0] == NULL:
        bundle[0] = cast(pointer[Bundle], calloc(1, sizeof(Bundle)))
    added: p_char = NULL
    if bundle[0] != NULL:
        added = extend(address(bundle[0].descriptors), sizeof(cython.int))
    if added != NULL:
        cast(cython.p_int, added)[0] = fd
    return added != NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def read_all(fd: cython.int, addr: p_char, size: uint64_t, offset: uint64_t) -> bint:
    done: uint64_t = 0
    while done < size:
        part = pread(fd, addr + done, size - done, offset + done)
        if part <= 0:
            return False
        done += part
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def return_unmapped(fd: cython.int, word: uint32_t) -> cython.void:
    """Returns a loan through the descriptor, for an arena that could not be mapped.

    The increment need not be atomic: only this reader writes that counter, and none of its threads
    has the arena mapped. A futex needs a mapping, so a waiting pool sees this at its next check.
    """
    offset = cast(uint64_t, cast(pointer[Header], NULL).returned + word)
    count: uint32_t = 0
    if read_all(fd, cast(p_char, address(count)), 4, offset):
        count += 1
        pwrite(fd, address(count), 4, offset)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def add_to(holder: pointer[pointer[Bundle]], borrowed: pointer[Borrowed]) -> bint:
    if holder[0] == NULL:
        holder[0] = cast(pointer[Bundle], calloc(1, sizeof(Bundle)))
    bundle = holder[0]
    if bundle == NULL:
        return False
    bundle.pieces.size = bundle.count * sizeof(Piece)
    bundle.items.size = bundle.count * sizeof(p_void)
    piece = cast(pointer[Piece], extend(address(bundle.pieces), sizeof(Piece)))
    item = cast(pointer[pointer[Borrowed]], extend(address(bundle.items), sizeof(p_void)))
    if piece == NULL or item == NULL:
        return False
    piece[0], item[0] = borrowed.piece, borrowed
    bundle.count += 1
    bundle.nbytes += piece.nbytes
    return True


def free_bundle(bundle: pointer[Bundle]) -> cython.void:
    if bundle != NULL:
        for index in range(bundle.count):
            let_go(cast(pointer[pointer[Borrowed]], bundle.items.data)[index])
        for index in range(bundle.descriptors.size // sizeof(cython.int)):
            fork.close_tracked(cast(cython.p_int, bundle.descriptors.data)[index])
        free_buffer(address(bundle.descriptors))
        free_buffer(address(bundle.pieces))
        free_buffer(address(bundle.items))
        free(bundle)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def let_go(borrowed: pointer[Borrowed]) -> cython.void:
    if borrowed.generation != fork.generation or add(address(borrowed.references), -1):
        return
    if borrowed.seen:
        global first_viewed
        lock(address(guard))
        if borrowed.prev == NULL:
            first_viewed = borrowed.next
        else:
            borrowed.prev.next = borrowed.next
        if borrowed.next != NULL:
            borrowed.next.prev = borrowed.prev
        unlock(address(guard))
    if borrowed.mapping == NULL:
        free(borrowed)
        return
    if borrowed.terms.word != NO_WORD and not borrowed.terms.is_provisional:
        header = cast(pointer[Header], borrowed.mapping.address)
        add(header.returned + borrowed.terms.word, 1)
        wake_pool(header)
    mappings.release(borrowed.mapping)
    free(borrowed)


@cython.final
@cython.freelist(8)
@cython.cclass
class ViewOwner:
    """Keeps a peer's cell for as long as a view uses it."""

    def __dealloc__(self) -> None:
        if self.borrowed != NULL:
            let_go(self.borrowed)


def see(bundle: pointer[Bundle], number: uint64_t) -> ViewOwner:
    global first_viewed
    view_owner: ViewOwner = ViewOwner.__new__(ViewOwner)
    borrowed = view_owner.borrowed = cast(pointer[pointer[Borrowed]], bundle.items.data)[number]
    add(address(borrowed.references), 1)
    if not borrowed.seen and borrowed.mapping != NULL:
        lock(address(guard))
        borrowed.seen, borrowed.prev, borrowed.next = True, NULL, first_viewed
        if first_viewed != NULL:
            first_viewed.prev = borrowed
        first_viewed = borrowed
        unlock(address(guard))
    return view_owner


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def open_arena(source: p_void, key: pointer[Key], addr: pointer[p_char]) -> cython.int:
    # Map it writable: PyTorch has no read-only tensors, so a user's write would be a segfault.
    addr[0] = map_sealed(cast(pointer[PeerArena], source).fd, key.length, True)
    if addr[0] == NULL:
        return errno.errno
    pinning.enrol(addr[0], key.length, address(cast(pointer[Header], addr[0]).epoch))
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def close_arena(source: p_void, key: pointer[Key], addr: p_char) -> cython.void:
    pinning.forget(addr, key.length)
    mman.munmap(addr, key.length)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def pass_on(inherited: bint) -> cython.void:
    """Sets whether a forked child inherits the arenas that have views.

    If it does, the fork is counted in each arena's header, so that the owner never reuses the
    cells.
    """
    borrowed = first_viewed
    done: pointer[Mapping] = NULL
    while borrowed != NULL:
        if borrowed.mapping != done:
            done = borrowed.mapping
            advice = mman.MADV_DOFORK if inherited else mman.MADV_DONTFORK
            mman.madvise(done.address, done.key.length, advice)
            add(address(cast(pointer[Header], done.address).forks), inherited)
        borrowed = borrowed.next


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def before_fork() -> cython.void:
    lock(address(guard))
    pass_on(True)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_parent() -> cython.void:
    pass_on(False)  # otherwise a later child would keep an arena that it has no view of
    unlock(address(guard))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_child() -> cython.void:
    global first_viewed
    guard.state = guard.waiters = 0
    first_viewed = NULL


pthread_atfork(before_fork, in_parent, in_child)
