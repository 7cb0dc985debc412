"""Locks pages in RAM, with a count for each, since one `munlock` undoes any number of `mlock`s."""

import ctypes
import errno
import mmap
import resource
import threading
from bisect import bisect_left, bisect_right
from collections import deque
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from pinwire._linux import credentials, maps
from pinwire._linux.fork import PerProcess, current_generation
from pinwire._linux.free_memory import headroom

_CAP_IPC_LOCK = 1 << 14
_UNCHECKED = 4 << 20  # a smaller range is locked without checking for free memory
# The kernel holds the address space's lock for the whole of a call. A thread that maps memory
# meanwhile waits, often with the GIL held, so long ranges are locked in steps.
_STEP = 16 << 20
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mlock.argtypes = _libc.munlock.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)


class LockCounts:
    """The locks of one process. All bounds are multiples of the page size."""

    def __init__(self) -> None:
        self._generation = current_generation()
        self._steps = [(0, 0)]  # sorted; each count holds from its address up to the next
        self._guard = threading.RLock()
        self._busy = False
        self._changes: deque[tuple[int, int, int]] = deque()

    def lock(self, start: int, end: int) -> None:
        _check_room(start, end)
        # The pages are counted first, so that no other thread unlocks them once they are locked.
        # Pages that were counted already are locked again, since they may have been remapped.
        self._submit(start, end, 1)
        try:
            for low in range(start, end, _STEP):
                if _libc.mlock(low, min(_STEP, end - low)):
                    raise _Refused(ctypes.get_errno())
        except BaseException as error:
            self.unlock(start, end)  # a call that fails may have locked a part
            if isinstance(error, _Refused):
                raise _explain(error.args[0], start, end) from None
            raise

    def unlock(self, start: int, end: int) -> None:
        if self._generation == current_generation():  # a forked child inherits no lock
            self._submit(start, end, -1)

    def _submit(self, start: int, end: int, change: int) -> None:
        # A finaliser can call this in the middle of a change. Its change then waits in the queue.
        with self._guard:
            if self._busy and change > 0:
                raise RuntimeError("cannot pin memory in code that has interrupted other pinning")
            self._changes.append((start, end, change))
            while self._changes and not self._busy:
                try:
                    self._busy = True
                    if self._changes:
                        self._apply(*self._changes.popleft())
                finally:
                    self._busy = False

    def _apply(self, start: int, end: int, change: int) -> None:
        steps = self._steps
        first = bisect_left(steps, start, key=_address)
        last = bisect_right(steps, end, key=_address)
        level = steps[first - 1][1] if first else -1
        counts = {start: level, **dict(steps[first:last]), end: steps[last - 1][1]}
        changed = [(at, count + change * (at < end)) for at, count in counts.items()]
        kept = []
        for step in changed:
            if step[1] != level:
                kept.append(step)
                level = step[1]
        steps[first:last] = kept
        for (low, count), (high, _) in pairwise(changed):
            if not count:
                _unlock(low, high)


class _Refused(Exception):
    """Carries the errno of `mlock`."""


_counts = PerProcess(LockCounts)


def lock_counts() -> LockCounts:
    """Returns this process's lock counts. A forked child starts with new ones."""
    return _counts.get()


def limit() -> int | None:
    """Returns the most bytes that this process may lock, or None if there is no limit."""
    # CAP_IPC_LOCK lifts the limit only in the initial user namespace.
    if credentials.maps_every_user() and int(_status("CapEff"), 16) & _CAP_IPC_LOCK:
        return None
    soft = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if soft == resource.RLIM_INFINITY else soft


def _address(step: tuple[int, int]) -> int:
    return step[0]


def _status(field: str) -> str:
    with suppress(OSError):
        for line in Path("/proc/self/status").read_bytes().splitlines():
            if line.startswith(f"{field}:".encode()):
                return line.split()[1].decode()
    return "0"


def _check_room(start: int, end: int) -> None:
    """Raises MemoryError if the range's absent pages do not fit in free memory.

    Locking faults every page in, and the kernel would kill a process to make room for them.
    """
    if end - start < _UNCHECKED:
        return
    absent, step = 0, 1 << 30
    for low in range(start, end, step):
        length = min(step, end - low)
        present = ctypes.create_string_buffer(length // mmap.PAGESIZE)
        if _libc.mincore(low, length, present):
            return  # mlock will say what is wrong
        absent += present.raw.count(0) * mmap.PAGESIZE
    if absent >= _UNCHECKED and (room := headroom()) is not None and absent > room[0]:
        raise MemoryError(
            f"cannot lock {end - start} bytes at {start:#x}: {absent} of them are not in memory "
            f"yet, and {room[0]} are left {room[1]}"
        )


def _unlock(start: int, end: int) -> None:
    for at in range(start, end, _STEP):
        if _libc.munlock(at, min(_STEP, end - at)):  # it stops at the first unmapped page
            with suppress(OSError):
                for low, high in maps.parts(at, end):
                    _libc.munlock(low, high - low)
            return


def _explain(code: int, start: int, end: int) -> Exception:
    length = end - start
    failure = f"cannot lock {length} bytes at {start:#x}"
    with suppress(OSError):
        if not maps.allows(start, end, "rw"):
            reason = "some of that memory is not mapped, or cannot be accessed"
            return ValueError(f"{failure}: {reason}")
    locked, most = int(_status("VmLck")) * 1024, limit()
    if most is not None and locked + length > most:
        return MemoryError(
            f"{failure}: {locked} bytes are locked already and the limit is {most}; "
            "close unused regions or raise it with ulimit -l"
        )
    if code == errno.EPERM:
        return PermissionError(code, f"{failure}: this process may not call mlock")
    return MemoryError(
        f"{failure} beside the {locked} locked already: the kernel is short of memory or of "
        f"mappings (vm.max_map_count), or the range passes the end of its file "
        f"({errno.errorcode[code]})"
    )
