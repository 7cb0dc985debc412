"""The memory monitor, which learns from userfaultfd what has been unmapped, moved or discarded.

A thread that changes watched memory blocks until the monitor has read the event, and may hold the
GIL or malloc's lock meanwhile. So the monitor takes no lock and allocates nothing. It writes to a
circular log, which each cache reads before a lookup.
"""

import errno as errnos
import os

import cython
from cython import NULL, address, bint, cast, p_void, pointer
from cython.cimports.libc.errno import EAGAIN, EINTR, EINVAL, ENOMEM
from cython.cimports.libc.stdint import UINT64_MAX, int64_t, uint32_t, uint64_t, uintptr_t
from cython.cimports.pinwire._linux import userfault
from cython.cimports.pinwire._linux.atomics import add, load, load64, pause, store, store64, swap
from cython.cimports.pinwire._linux.pages import PAGE
from cython.cimports.pinwire._linux.syscalls import now, pthread_atfork, start_thread
from cython.cimports.pinwire._memory.rcache.monitor import (
    KNOWN,
    LOG_SIZE,
    MAX_SETTLING_NS,
    Change,
    Reader,
)
from cython.cimports.posix import mman
from cython.cimports.posix.unistd import close, usleep

from pinwire._linux import maps
from pinwire._util.interrupts import reraise_interrupt

descriptor = cython.declare(cython.int, -1)
probe_page = cython.declare(p_void, NULL)
empty_probe_works = cython.declare(uint32_t, 0)
deaf = cython.declare(uint32_t, 0)  # set if the descriptor fails, because other code closed it

changes = cython.declare(Change[LOG_SIZE])
written = cython.declare(uint64_t, 0)
reading = cython.declare(uint32_t, 0)  # set while an event may be read but not yet logged
forks = cython.declare(uint32_t, 0)

# The inodes of shared anonymous memory that another process may have inherited. That process could
# discard the pages without this one getting an event.
inherited = cython.declare(set, set())
inherited_at = cython.declare(int64_t, -1)  # the value of `forks` when `inherited` was read

# The mappings of private memory that were last found to be watched, and have not changed since. A
# range in one of them needs no look at the kernel's list, which before Linux 6.11 is slow.
known = cython.declare(Change[KNOWN])
known_count = cython.declare(uint64_t, 0)  # how many have ever been added
known_reader = cython.declare(Reader)


def obstacle() -> str | None:
    """Returns None if memory can be watched, or else a text of the form "reason; remedy"."""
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
    """Returns a userfaultfd that watches the probe page, or a negative errno."""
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
    mman.madvise(probe_page, PAGE, mman.MADV_DONTNEED)  # an event for `run` to test the empty probe
    return None


def watch(start: uint64_t, end: uint64_t) -> str:
    """Starts logging changes to a range. Returns None, or the reason why it cannot be watched."""
    if is_known(start, end):
        return None
    seen: Reader = known_reader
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
            # Watch the whole mapping. Watching a part would split it, which makes mremap fail and
            # uses up the process's limit on mappings.
            error = userfault.watch(descriptor, region.start, region.end - region.start)
            if error:
                return f"userfaultfd refused it ({os.strerror(error)})"
            after = maps.covering(max(start, region.start), min(end, region.end))
            if [part.inode for part in after] != [region.inode]:
                return "it was mapped anew meanwhile"
            if not region.inode:
                add_known(after[0].start, after[0].end, address(seen))
    except OSError as problem:
        reraise_interrupt(problem)
        return f"{maps.PATH} cannot be read ({problem.strerror})"
    return None


@cython.cfunc
@cython.exceptval(check=False)
def is_known(start: uint64_t, end: uint64_t) -> bint:
    change = cython.declare(Change)
    index: cython.int
    is_settled = settle()
    while next_change(address(known_reader), address(change)):
        for index in range(KNOWN):
            if known[index].start < change.end and change.start < known[index].end:
                known[index] = Change(0, 0)
    for index in range(KNOWN):
        if known[index].start <= start < end <= known[index].end:
            return is_settled
    return False


@cython.cfunc
@cython.exceptval(check=False)
def add_known(start: uint64_t, end: uint64_t, seen: pointer[Reader]) -> cython.void:
    """Does nothing if another thread has read on from `seen`, perhaps past a change to this."""
    global known_count
    if seen.position == known_reader.position and seen.forks == known_reader.forks:
        known[known_count % KNOWN] = Change(start, end)
        known_count += 1


@cython.cfunc
@cython.exceptval(-1, check=False)
def is_inherited(inode: object) -> bint:
    if inherited_at != load(address(forks)):  # a fork from C code does not run Python's hooks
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
    """Waits until every change that has begun is in the log. Returns False if it cannot be sure.

    munmap frees an address before it sends the event, so another thread may already have mapped it
    again. The caller may keep the GIL, since no thread that this waits for needs it.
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
    """Spins at first, then sleeps. Only yielding would never let a lower-priority thread finish."""
    if turns < 200:
        pause()
    else:
        usleep(10)


def start_reading(reader: pointer[Reader]) -> cython.void:
    reader.position, reader.forks = load64(address(written)), load(address(forks))


def next_change(reader: pointer[Reader], change: pointer[Change]) -> bint:
    """Reads the next change, or returns False at the end of the log.

    After a fork or an overrun of the log, it reports all memory as changed.
    """
    turns: uint64_t = 0
    while load(address(reading)):  # munmap can return once its event is read, before it is logged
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
        # A zero-length probe costs less than half as much, but is not documented to detect a
        # change. So it is used only after it has been seen to work, here, with an event pending.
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
    """Counts a fork, after which copy-on-write can replace the parent's pages with no event."""
    add(address(forks), 1)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_child() -> cython.void:
    global descriptor, reading, deaf
    # The descriptor watches the parent's memory. If it stayed open here with nobody reading it, it
    # could block the parent's munmap.
    if descriptor >= 0 and not deaf:
        close(descriptor)
    descriptor, reading, deaf = -1, 0, 0
    record_fork()


pthread_atfork(record_fork, record_fork, in_child)
os.register_at_fork(after_in_parent=note_inherited, after_in_child=note_inherited)
note_inherited()
