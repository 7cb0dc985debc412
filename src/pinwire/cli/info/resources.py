"""Checks of this process's share of the machine."""

import ctypes
import itertools
import mmap
import os
import resource
import signal

from pinwire._linux import pages
from pinwire._linux.free_memory import headroom
from pinwire._memory.rcache import monitor
from pinwire._transport.fabric import providers
from pinwire.cli import host, text
from pinwire.cli.children import ChildError, in_child
from pinwire.cli.info.finding import Finding

_FEW_DESCRIPTORS = 1024
_LITTLE_MEMORY = 512 << 20
_LOCK_TRIAL = 4 << 20
_LITTLE_FOR_RDMA = 256 << 20


def cores() -> Finding:
    allowed, quota = sorted(os.sched_getaffinity(0)), host.cpu_quota()
    summary = f"{len(allowed)} of {os.cpu_count()} usable ({spans(allowed)})"
    if quota is not None:
        summary += f", with a cgroup quota of {quota:g}"
    finding = Finding(summary, {"allowed": allowed, "total": os.cpu_count(), "quota": quota})
    if len(allowed) < 2:
        return finding.limited(
            "Two processes on one core take turns, so each message costs a context switch.",
            "Allow a second core (taskset; Docker: --cpuset-cpus).",
        )
    if quota is not None and quota < 2:
        return finding.limited(
            "Two busy processes use up the quota, and are then paused.",
            "Raise the quota to 2 or more (Docker: --cpus).",
        )
    return finding


def spans(numbers: list[int]) -> str:
    """Formats sorted numbers as ranges, such as 0-3,8."""
    groups = itertools.groupby(enumerate(numbers), lambda item: item[1] - item[0])
    runs = [[number for _, number in group] for _, group in groups]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def huge_pages() -> Finding:
    setting = pages.huge_setting()
    granted = in_child(_get_huge_page, pages.huge_size())
    facts = {"setting": setting, "granted": granted}
    if granted:
        return Finding(f"granted on request (setting: {setting or 'unknown'})", facts)
    finding = Finding("not granted, so large arrays copy more slowly", facts)
    if setting in ("always", "madvise"):
        return finding.limited(
            "They are on, but disabled for this process, or memory is too fragmented.",
            "Look for prctl(PR_SET_THP_DISABLE) in whatever started this process, or free memory.",
        )
    return finding.limited(
        f"Transparent huge pages are {'off' if setting else 'absent or hidden'}.",
        "As root on the host: echo madvise > /sys/kernel/mm/transparent_hugepage/enabled",
    )


def _get_huge_page(page: int) -> bool:
    def held() -> int:
        return host.number(host.PROC / "self/smaps_rollup", "AnonHugePages") or 0

    with mmap.mmap(-1, 2 * page, mmap.MAP_PRIVATE) as memory:
        try:
            memory.madvise(mmap.MADV_HUGEPAGE)
        except OSError:
            return False
        before = held()
        memory[page - 1] = memory[page] = 1  # the middle lies in a whole huge page
        return held() > before


def descriptors() -> Finding:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    finding = Finding(f"up to {soft:,} (hard limit {hard:,})", {"limit": soft, "hard_limit": hard})
    if soft < _FEW_DESCRIPTORS:
        return finding.limited(
            "Each connection holds a few descriptors, so few connections fit.",
            "Raise the limit with ulimit -n (Docker: --ulimit nofile=65536).",
        )
    return finding


def memory() -> Finding:
    room = headroom()
    if room is None:
        raise OSError("cannot read /proc/meminfo, or a cgroup's limit")
    available, bound = room
    finding = Finding(f"{text.size(available)} left {bound}", {"available": available})
    if available < _LITTLE_MEMORY:
        return finding.limited(
            "Large or queued messages can use up what is left.",
            "Free memory or raise the limit (Docker: --memory), or lower "
            "PINWIRE_MAX_QUEUED_BYTES and PINWIRE_MAX_MESSAGE_BYTES.",
        )
    return finding


def lockable_memory() -> Finding:
    soft = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    limit = None if soft == resource.RLIM_INFINITY else soft
    code = in_child(_lock, _LOCK_TRIAL)
    summary = "{} {} (limit: {})".format(
        "could not lock" if code else "locked",
        text.size(_LOCK_TRIAL),
        "none" if limit is None else text.size(limit),
    )
    finding = Finding(summary, {"limit": limit, "locked": not code})
    if code:
        return finding.limited(
            f"mlock failed: {os.strerror(code)}. Messages over shared memory do not need it.",
            "To pin memory, raise ulimit -l (Docker: --ulimit memlock=-1) and allow mlock.",
        )
    if limit is not None and limit < _LITTLE_FOR_RDMA and providers.has_adapter():
        return finding.limited(
            "Each connection over an RDMA card pins at least 1 MiB, and a message that does not "
            "fit in the rest is copied.",
            "Raise ulimit -l (Docker: --ulimit memlock=-1).",
        )
    return finding


def _lock(nbytes: int) -> int:
    """Returns the errno, or 0."""
    mlock = ctypes.CDLL(None, use_errno=True).mlock
    failed = mlock(ctypes.create_string_buffer(nbytes), ctypes.c_size_t(nbytes))
    return ctypes.get_errno() if failed else 0


def memory_monitor() -> Finding:
    try:
        obstacle = in_child(monitor.obstacle)
    except ChildError as error:
        if error.killed_by != signal.SIGSYS:
            raise
        obstacle = (
            "a seccomp filter kills a process that calls userfaultfd; "
            "allow the call in the seccomp profile, or set PINWIRE_CACHE=no"
        )
    if obstacle is None:
        return Finding("userfaultfd works, so idle registrations are kept", {"works": True})
    why, _, advice = obstacle.partition("; ")
    return Finding("no idle registration is kept, so each use pins anew", {"works": False}).limited(
        f"{why}.", f"Messages over shared memory do not need it. To keep registrations, {advice}."
    )
