"""What /proc and /sys say about this process's share of the machine. Any file may be missing."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

PROC = Path("/proc")
SYS = Path("/sys")


def read(path: Path) -> str:
    """Empty if the file cannot be read."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def number(path: Path, key: str = "") -> int | None:
    """The number that starts a file, or that follows `key` at the start of a line."""
    start = rf"^{key}:?\s+" if key else r"\A"
    match = re.search(start + r"(\d+)( kB)?", read(path), re.MULTILINE)
    return None if match is None else int(match[1]) * (1024 if match[2] else 1)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and the groups above it, in both cgroup versions."""
    groups = {}
    for line in read(PROC / "self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(group)
    for line in read(PROC / "self/mountinfo").splitlines():
        fields = line.split(" ")
        root, mount, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        mounted = kind in groups and (kind == "cgroup2" or controller in options)
        if mounted and groups[kind].is_relative_to(root):
            inner = groups[kind].relative_to(root)
            yield from (Path(mount, folder) for folder in (inner, *inner.parents))


def cpu_quota() -> float | None:
    """The tightest cgroup limit on processor time, in cores."""
    quotas = []
    for folder in _cgroups("cpu"):
        words = read(folder / "cpu.max").split()
        quota, period = words or [read(folder / f"cpu.cfs_{w}_us") for w in ("quota", "period")]
        if quota.isdigit() and period.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def two_cores(allowed: set[int]) -> tuple[int, int]:
    """Not two threads of one core, and not the same one twice, if that can be helped."""

    def threads(core: int) -> str:
        return read(SYS / f"devices/system/cpu/cpu{core}/topology/thread_siblings_list")

    first, *others = sorted(allowed)
    apart = (core for core in others if threads(core) != threads(first))
    return first, next(apart, others[0] if others else first)
