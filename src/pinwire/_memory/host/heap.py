"""Allocates cells of shared memory, and recycles each once no process can see it any more.

A cell that a forked child or a disconnected reader may still see is never reused, so nobody has to
wait for it. Its arena stops serving allocations and is closed once it is empty, which leaves the
freeing to the kernel. If other cells keep the arena open, such a reader's cell has its pages freed
when the reader releases it or dies.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.libc.string import memset
from cython.cimports.pinwire._linux.atomics import load, lock, swap, unlock
from cython.cimports.pinwire._linux.pages import HUGE_PAGE, PAGE
from cython.cimports.pinwire._linux.syscalls import (
    eventfd_write,
    futex_wait,
    now,
    pthread_atfork,
)
from cython.cimports.pinwire._memory.host import arenas, exported
from cython.cimports.pinwire._memory.host.arenas import Arena, Cell
from cython.cimports.pinwire._memory.host.heap import (
    MAX_ARENA,
    MAX_CELLS,
    MAX_IDLE_BYTES,
    MIN_ARENA,
    MIN_BITS,
    SIZES,
    SizeClass,
)

timer = -1
by_size = cython.declare(SizeClass[SIZES])
pools = cython.declare(pointer[SizeClass], NULL)
doomed = cython.declare(pointer[Cell], NULL)
orphans = cython.declare(pointer[Cell], NULL)
struck = cython.declare(pointer[Arena], NULL)  # arenas to destroy, linked through `size_class`
idle_bytes = cython.declare(uint64_t, 0)  # excludes the cells of pools


def size_class_for(size: uint64_t) -> pointer[SizeClass]:
    """Returns the power-of-two size class for `size`.

    A cell gets pages only for the size requested, unless it shares a huge page with others.
    """
    cell_size: uint64_t = 1 << MIN_BITS
    size_class: pointer[SizeClass] = by_size
    while cell_size < size:
        cell_size *= 2
        size_class += 1
    size_class.cell_size = cell_size
    return size_class


def open_size_class(size: uint64_t, limit: uint64_t) -> pointer[SizeClass]:
    """Creates a pool's own size class, of `limit` cells. Returns NULL if out of memory."""
    global pools
    size_class = cast(pointer[SizeClass], calloc(1, sizeof(SizeClass)))
    if size_class != NULL:
        step: uint64_t = PAGE if size >= PAGE else 1 << MIN_BITS
        if size >= HUGE_PAGE:
            step = HUGE_PAGE
        size_class.cell_size, size_class.limit = (size + step - 1) // step * step, limit
        lock(address(arenas.guard))
        size_class.next, pools = pools, size_class
        unlock(address(arenas.guard))
    return size_class


def close_size_class(size_class: pointer[SizeClass]) -> cython.void:
    lock(address(arenas.guard))
    size_class.closed = True
    while size_class.idle != NULL:
        move(size_class.idle, arenas.FREEING)
    unlock_and_tidy()


def take(
    size_class: pointer[SizeClass], size: uint64_t, taken: pointer[pointer[Cell]]
) -> cython.int:
    """Takes a cell, which may lack pages. Returns 0 or an errno: EAGAIN if a pool is exhausted."""
    lock(address(arenas.guard))
    error: cython.int = 0
    cell: pointer[Cell] = find_free(size_class)
    if cell == NULL:
        error = errno.EAGAIN if 0 < size_class.limit <= size_class.used else grow(size_class)
        # The new arena has to be used, since only the release of its last cell closes it.
        cell = NULL if error else find_without_pages(size_class)
    if cell != NULL:
        cell.size, cell.forks = size, load(address(cell.arena.header.forks))
        move(cell, arenas.HELD)
        size_class.used += 1
    unlock_and_tidy()
    taken[0] = cell
    return error


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def find_free(size_class: pointer[SizeClass]) -> pointer[Cell]:
    if size_class.idle == NULL and size_class.lent != NULL:
        collect(size_class, size_class.limit or 4)
    if 0 < size_class.limit <= size_class.used:
        return NULL
    if size_class.idle != NULL:
        return size_class.idle.prev  # the newest is the likeliest to be in cache
    return find_without_pages(size_class)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def find_without_pages(size_class: pointer[SizeClass]) -> pointer[Cell]:
    cell, arena = size_class.vacant, size_class.newest
    if cell == NULL and arena != NULL and arena.started < arena.count:
        cell = arena.cells + arena.started
        cell.arena = arena
        cell.data = cast(p_char, arena.header) + arenas.HEADER_SIZE
        cell.data += arena.started * arena.cell_size
        arena.started += 1
    if cell != NULL:
        cell.arena.busy += 1
    return cell


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def grow(size_class: pointer[SizeClass]) -> cython.int:
    """Adds an arena. Outside pools their sizes double, so that many arrays need few descriptors."""
    cells: uint64_t = size_class.limit
    if not cells:
        cells = max(MIN_ARENA // size_class.cell_size, 4) << min(size_class.arenas, 16)
        cells = max(min(cells, MAX_ARENA // size_class.cell_size, cast(uint64_t, MAX_CELLS)), 1)
    arena: pointer[Arena] = NULL
    error = arenas.create(size_class.cell_size, cells, address(arena))
    if error:
        return error
    if not arenas.enlist(arena):
        arenas.destroy(arena)
        return errno.ENOMEM
    arena.size_class, size_class.newest = size_class, arena
    size_class.arenas += 1
    if timer >= 0:
        eventfd_write(timer, 1)
    return 0


def drop(cell: pointer[Cell]) -> cython.void:
    """Releases the local hold on a cell, which is recycled once its readers release it too."""
    lock(address(arenas.guard))
    arenas.wake_pool(cell.arena.header)
    if exported.collect(cell):
        settle(cell)
    else:
        move(cell, arenas.LENT)
    unlock_and_tidy()


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def collect(size_class: pointer[SizeClass], most: uint64_t) -> cython.void:
    """Checks up to `most` lent cells for returned loans, resuming where the last call stopped."""
    for _ in range(min(most, size_class.used)):
        cell = size_class.lent
        if cell == NULL:
            return
        size_class.lent = cell.next
        if exported.collect(cell):
            settle(cell)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def settle(cell: pointer[Cell]) -> cython.void:
    arena = cell.arena
    size_class = cast(pointer[SizeClass], arena.size_class)
    size_class.used -= 1
    if cell.loans != NULL or was_forked(cell):
        move(cell, arenas.UNUSED if cell.loans == NULL else arenas.ORPHANED)
        drain(arena)
        let_go(arena)
    elif (
        arena.draining or size_class.closed or not cell.size or (timer < 0 and not size_class.limit)
    ):
        move(cell, arenas.FREEING)
    else:
        cell.idle_since = now()
        move(cell, arenas.IDLE)
        limit_idle(cell)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def free_orphans() -> cython.void:
    """Frees the orphaned cells whose readers have released them or died.

    Each check may cost a system call, so it stops after 32 that find the cell still in use.
    """
    global orphans
    misses: cython.int = 0
    while orphans != NULL and misses < 32:
        cell = orphans
        orphans = cell.next
        exported.collect(cell)
        if cell.loans != NULL:
            misses += 1
        elif was_forked(cell):
            move(cell, arenas.UNUSED)
        else:
            cell.arena.busy += 1
            move(cell, arenas.FREEING)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def was_forked(cell: pointer[Cell]) -> bint:
    return cell.forks != load(address(cell.arena.header.forks))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def drain(arena: pointer[Arena]) -> cython.void:
    if arena.draining:
        return
    arena.draining = True
    size_class = cast(pointer[SizeClass], arena.size_class)
    if size_class.newest == arena:
        size_class.newest = NULL
    for index in range(arena.started):
        cell = arena.cells + index
        if cell.state == arenas.IDLE or cell.state == arenas.VACANT:
            move(cell, arenas.FREEING if cell.state == arenas.IDLE else arenas.UNUSED)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def limit_idle(spared: pointer[Cell]) -> cython.void:
    """Frees the oldest idle cells until they fit in MAX_IDLE_BYTES.

    `spared` stays whatever its size, so that a loop over huge arrays can reuse its memory.
    """
    while idle_bytes > MAX_IDLE_BYTES:
        oldest: pointer[Cell] = NULL
        for index in range(cast(cython.int, SIZES)):
            cell = by_size[index].idle
            if cell == NULL or cell == spared:  # noqa: SIM109
                continue
            if oldest == NULL or cell.idle_since < oldest.idle_since:
                oldest = cell
        if oldest == NULL:
            return
        move(oldest, arenas.FREEING)


def wait(size_class: pointer[SizeClass], ns: int64_t) -> cython.void:
    """Sleeps until one of a pool's cells may be free, for at most `ns` nanoseconds."""
    lock(address(arenas.guard))
    arena = size_class.newest if size_class.lent == NULL else size_class.lent.arena
    if arena == NULL or size_class.arenas > 1:
        ns = min(ns, 2_000_000)  # poll, since the wake-up may go to another arena's futex
    if arena == NULL:
        unlock(address(arenas.guard))
        unused: cython.uint = 0
        futex_wait(address(unused), 0, ns)
        return
    arena.busy += 1
    swap(address(arena.header.wanted), 1)
    collect(size_class, size_class.limit)
    full: bint = size_class.used >= size_class.limit
    unlock(address(arenas.guard))
    if full:
        futex_wait(address(arena.header.wanted), 1, ns)
    lock(address(arenas.guard))
    let_go(arena)
    unlock_and_tidy()


def tick(idle_before: int64_t) -> cython.void:
    """Collects returned loans, and frees the cells that became idle before `idle_before`."""
    lock(address(arenas.guard))
    for index in range(cast(cython.int, SIZES)):
        size_class: pointer[SizeClass] = by_size + index
        collect(size_class, 4096)
        while size_class.idle != NULL and size_class.idle.idle_since < idle_before:
            move(size_class.idle, arenas.FREEING)
    link = address(pools)
    while link[0] != NULL:
        size_class = link[0]
        collect(size_class, 4096)
        if size_class.closed and not size_class.arenas:
            link[0] = size_class.next
            free(size_class)
        else:
            link = address(size_class.next)
    free_orphans()
    unlock_and_tidy()


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def move(cell: pointer[Cell], state: cython.int) -> cython.void:
    global idle_bytes
    head = list_for(cell)
    if head != NULL:
        cell.prev.next, cell.next.prev = cell.next, cell.prev
        if head[0] == cell:
            head[0] = NULL if cell.next == cell else cell.next
    if not cast(pointer[SizeClass], cell.arena.size_class).limit:
        idle_bytes -= cell.committed if cell.state == arenas.IDLE else 0
        idle_bytes += cell.committed if state == arenas.IDLE else 0
    cell.state = state
    head = list_for(cell)
    if head != NULL and head[0] == NULL:
        head[0] = cell.prev = cell.next = cell
    elif head != NULL:
        cell.prev, cell.next = head[0].prev, head[0]
        cell.prev.next = cell.next.prev = cell


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def list_for(cell: pointer[Cell]) -> pointer[pointer[Cell]]:
    size_class = cast(pointer[SizeClass], cell.arena.size_class)
    if cell.state == arenas.IDLE:
        return address(size_class.idle)
    if cell.state == arenas.LENT:
        return address(size_class.lent)
    if cell.state == arenas.VACANT:
        return address(size_class.vacant)
    if cell.state == arenas.ORPHANED:
        return address(orphans)
    return address(doomed) if cell.state == arenas.FREEING else NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def let_go(arena: pointer[Arena]) -> cython.void:
    global struck
    arena.busy -= 1
    if not arena.busy:
        drain(arena)
        for index in range(arena.started):
            if arena.cells[index].state == arenas.ORPHANED:
                move(arena.cells + index, arenas.UNUSED)
                exported.write_off(arena.cells + index)
        cast(pointer[SizeClass], arena.size_class).arenas -= 1
        arenas.strike(arena)
        arena.size_class, struck = cast(p_void, struck), arena


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def unlock_and_tidy() -> cython.void:
    """Unlocks, and frees the doomed cells and removed arenas outside the lock, as that is slow."""
    global struck
    while doomed != NULL or struck != NULL:
        cell, arena = doomed, struck
        if cell == NULL:
            struck = cast(pointer[Arena], arena.size_class)
            unlock(address(arenas.guard))
            arenas.destroy(arena)
            lock(address(arenas.guard))
            continue
        move(cell, arenas.UNUSED)
        if cell.arena.cell_size >= PAGE:  # smaller cells share pages, which go with their arena
            unlock(address(arenas.guard))
            arenas.punch(cell)
            lock(address(arenas.guard))
        if not cell.arena.draining:
            move(cell, arenas.VACANT)
        let_go(cell.arena)
    unlock(address(arenas.guard))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def before_fork() -> cython.void:
    lock(address(arenas.guard))
    arenas.note_fork()


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_parent() -> cython.void:
    unlock(address(arenas.guard))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_child() -> cython.void:
    global timer, pools, doomed, orphans, struck, idle_bytes
    arenas.guard.state = arenas.guard.waiters = 0
    arenas.forget_all()
    memset(by_size, 0, sizeof(by_size))
    pools, doomed, orphans, struck = NULL, NULL, NULL, NULL
    timer, idle_bytes = -1, 0


pthread_atfork(before_fork, in_parent, in_child)
