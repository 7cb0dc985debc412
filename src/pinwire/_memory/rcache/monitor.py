"""Hears from the kernel which memory has been unmapped, moved or discarded.

A thread that changes watched memory waits until the monitor has read the event, perhaps holding
the GIL or the allocator's lock. So the monitor takes no lock and allocates nothing. It writes to a
circular log, and each cache reads the log before it answers.
"""

import errno as errnos
import os

import cython
from cython import NULL, address, bint, cast, p_void, pointer
from cython.cimports.libc.errno import EAGAIN, EINTR, EINVAL, ENOMEM
from cython.cimports.libc.stdint import UINT64_MAX, int64_t, uint32_t, uint64_t, uintptr_t
from cython.cimports.pinwire._linux import userfault
from cython.cimports.pinwire._linux.atomics import add, load, load64, pause, store, store64, swap
from cython.cimports.pinwire._linux.syscalls import now, pthread_atfork, start_thread
from cython.cimports.pinwire._memory.rcache.monitor import (
    LOG_SIZE,
    MAX_SETTLING_NS,
    Change,
    Reader,
)
from cython.cimports.posix import mman
from cython.cimports.posix.unistd import close, usleep

from pinwire._linux import maps
from pinwire._util.interrupts import reraise_interrupt

PAGE = cython.declare(uint64_t, os.sysconf("SC_PAGESIZE"))

descriptor = cython.declare(cython.int, -1)
probe_page = cython.declare(p_void, NULL)
empty_probe_works = cython.declare(uint32_t, 0)
deaf = cython.declare(uint32_t, 0)  # the descriptor has failed: someone must have closed it

changes = cython.declare(Change[LOG_SIZE])
written = cython.declare(uint64_t, 0)
reading = cython.declare(uint32_t, 0)  # an event may have been read that is not in the log yet
forks = cython.declare(uint32_t, 0)

# Shared anonymous memory that another process may have. That one could discard its pages unheard.
inherited = cython.declare(set, set())
inherited_at = cython.declare(int64_t, -1)  # the value of `forks` that it is good for


def obstacle() -> str | None:
    """Why no memory can be watched in this process, and after a semicolon what to do."""
    if not os.access(maps.PATH, os.R_OK):
        return f"{maps.PATH} cannot be read; mount /proc"
    if load(address(deaf)):
        return "the monitor's descriptor was closed by other code; leave it open"
    if descriptor < 0:
        trial = open_descriptor()
        if trial < 0:
            return explain(-trial)
        close(trial)
    return None


@cython.cfunc
def explain(error: cython.int) -> str:
    if error in (errnos.EPERM, errnos.EACCES):
        advice = (
            "allow the call in the container's seccomp profile; "
            "before Linux 5.11, also set vm.unprivileged_userfaultfd=1"
        )
    elif error == errnos.ENOSYS:
        advice = "use a kernel with CONFIG_USERFAULTFD, and a seccomp profile that allows the call"
    elif error == EINVAL:
        advice = "its write-protect mode needs Linux 5.7 on x86-64, or 6.10 on aarch64"
    else:
        advice = "raise the limits on open files and memory"
    return f"userfaultfd failed ({os.strerror(error)}); {advice}"


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def open_descriptor() -> cython.int:
    """A userfaultfd that watches the probe page, or minus an errno."""
    global probe_page
    if probe_page == NULL:
        page = mman.mmap(NULL, PAGE, mman.PROT_NONE, mman.MAP_PRIVATE | mman.MAP_ANONYMOUS, -1, 0)
        if page == mman.MAP_FAILED:
            return -ENOMEM
        probe_page = page
    fd = userfault.create()
    if fd < 0:
        return fd
    error = userfault.watch(fd, cast(uintptr_t, probe_page), PAGE)
    if error:
        close(fd)
        return -error
    return fd


@cython.cfunc
def start_monitor() -> str:
    """Returns None, or why it failed. Holds the GIL throughout, so only one thread gets here."""
    global descriptor
    fd = open_descriptor()
    if fd < 0:
        return explain(-fd)
    descriptor = fd
    error = start_thread(run, NULL, "pinwire-monitor")
    if error:
        descriptor = -1
        close(fd)
        return f"cannot start a thread ({os.strerror(error)}); raise the limit on processes"
    mman.madvise(probe_page, PAGE, mman.MADV_DONTNEED)  # an event to try the empty probe on
    return None


def watch(start: uint64_t, end: uint64_t) -> str:
    """Has every later change to a range logged. Returns None, or why that cannot be done."""
    try:
        regions = maps.covering(start, end)
        if not regions:
            return "it is not mapped in this process"
        for region in regions:
            if region.inode and not region.shared_anonymous:
                return "it belongs to a file, which can lose pages unnoticed"
            if region.inode and is_inherited(region.inode):
                return "another process may share it"
        if load(address(deaf)):
            return obstacle()
        if descriptor < 0 and (failure := start_monitor()):
            return failure
        for region in regions:
            # Watching a part would split the mapping: mremap fails on that, and maps run out.
            error = userfault.watch(descriptor, region.start, region.end - region.start)
            if error:
                return f"userfaultfd refused it ({os.strerror(error)})"
            after = maps.covering(max(start, region.start), min(end, region.end))
            if [part.inode for part in after] != [region.inode]:
                return "it was mapped anew meanwhile"
    except OSError as problem:
        reraise_interrupt(problem)
        return f"{maps.PATH} cannot be read ({problem.strerror})"
    return None


@cython.cfunc
@cython.exceptval(-1, check=False)
def is_inherited(inode: object) -> bint:
    if inherited_at != load(address(forks)):  # a fork from C ran no hook
        note_inherited()
    return inherited_at != load(address(forks)) or inode in inherited


def note_inherited() -> None:
    global inherited, inherited_at
    count = load(address(forks))
    try:
        inherited = maps.shared_anonymous_inodes()
    except OSError as error:
        reraise_interrupt(error)
        return
    inherited_at = count


def settle() -> bint:
    """Waits until every change that has begun is in the log. False if that cannot be made sure.

    munmap frees an address before it sends the event, so another thread may have it again by now.
    The caller may keep the GIL: nobody that this waits for needs it.
    """
    if descriptor < 0:
        return True
    deadline: int64_t = 0
    turns: uint64_t = 0
    while not load(address(deaf)):
        length: uint64_t = 0 if load(address(empty_probe_works)) else PAGE
        error = userfault.probe(descriptor, cast(uintptr_t, probe_page), length)
        if error != EAGAIN:
            return error == (0 if length else EINVAL)
        if not deadline:
            deadline = now() + MAX_SETTLING_NS
        elif now() > deadline:
            break
        turns += 10
        rest(turns)
    return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def rest(turns: uint64_t) -> cython.void:
    """Spins at first. A mere yield would never let a thread of lower priority finish."""
    if turns < 200:
        pause()
    else:
        usleep(10)


def start_reading(reader: pointer[Reader]) -> cython.void:
    reader.position, reader.forks = load64(address(written)), load(address(forks))


def next_change(reader: pointer[Reader], change: pointer[Change]) -> bint:
    """False at the end of the log. After a fork or an overrun, all memory counts as changed."""
    turns: uint64_t = 0
    while load(address(reading)):  # munmap returns as soon as its event has been read
        turns += 1
        rest(turns)
    if reader.forks == load(address(forks)):
        if reader.position == load64(address(written)):
            return False
        slot = address(changes[reader.position % LOG_SIZE])
        change.start, change.end = load64(address(slot.start)), load64(address(slot.end))
        if load64(address(written)) - reader.position < LOG_SIZE:
            reader.position += 1
            return True
    start_reading(reader)
    change.start, change.end = 0, UINT64_MAX
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def run(unused: p_void) -> p_void:
    change = cython.declare(Change)
    error: cython.int = 0
    while error in (0, EAGAIN, EINTR):
        userfault.wait(descriptor)
        # A probe of no pages costs less than half, but no manual promises that it sees a change.
        if not empty_probe_works and userfault.probe(descriptor, 0, 0) == EAGAIN:
            store(address(empty_probe_works), 1)
        swap(address(reading), 1)
        error = userfault.read(descriptor, address(change.start), address(change.end))
        if not error and change.start < change.end:
            slot = address(changes[written % LOG_SIZE])
            store64(address(slot.start), change.start)
            store64(address(slot.end), change.end)
            store64(address(written), written + 1)
        store(address(reading), 0)
    store(address(deaf), 1)
    return NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def record_fork() -> cython.void:
    """A write after a fork can move the parent to a copy of the page, with no event."""
    add(address(forks), 1)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_child() -> cython.void:
    global descriptor, reading, deaf
    # The descriptor is for the parent's memory, and with no reader would block its munmap.
    if descriptor >= 0 and not deaf:
        close(descriptor)
    descriptor, reading, deaf = -1, 0, 0
    record_fork()


pthread_atfork(record_fork, record_fork, in_child)
os.register_at_fork(after_in_parent=note_inherited, after_in_child=note_inherited)
note_inherited()
