"""What /proc and /sys say about this process's share of the machine. Any file may be missing."""

import os
import re
from pathlib import Path

from pinwire._linux import cgroups

PROC = Path("/proc")
SYS = Path("/sys")


def read(path: Path) -> str:
    """Returns the file's text, or an empty string if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def number(path: Path, key: str = "") -> int | None:
    """The number that starts a file, or that follows `key` at the start of a line."""
    start = rf"^{key}:?\s+" if key else r"\A"
    match = re.search(start + r"(\d+)( kB)?", read(path), re.MULTILINE)
    return None if match is None else int(match[1]) * (1024 if match[2] else 1)


def cpu_quota() -> float | None:
    """The tightest cgroup limit on processor time, in cores."""
    quotas = []
    for folder in map(Path, cgroups.folders("cpu")):
        words = read(folder / "cpu.max").split()
        quota, period = words or [read(folder / f"cpu.cfs_{w}_us") for w in ("quota", "period")]
        if quota.isdigit() and period.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def two_cores(allowed: set[int]) -> tuple[int, int]:
    """Picks two CPUs, on different physical cores if possible, or the same one if it is alone."""

    def threads(core: int) -> str:
        return read(SYS / f"devices/system/cpu/cpu{core}/topology/thread_siblings_list")

    first, *others = sorted(allowed)
    apart = (core for core in others if threads(core) != threads(first))
    return first, next(apart, others[0] if others else first)
