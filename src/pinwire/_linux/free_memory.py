"""Finds how much memory is left, on the machine and under cgroup limits.

The kernel maps shared memory of any size, and kills a process only when the pages run out. So
callers have to check first.
"""

from collections.abc import Iterator

from pinwire._linux import cgroups
from pinwire._util.interrupts import suppress

_MEMINFO = "/proc/meminfo"
# For each cgroup version: the limit's file, the usage's file, and the keys in memory.stat that
# count reclaimable memory.
_V2 = ("memory.max", "memory.current", ("active_file", "inactive_file"))
_V1 = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def headroom() -> tuple[int, str] | None:
    """Returns the free bytes and a phrase naming the tightest limit, or None if unknown."""
    return min([*_machine(), *_cgroups()], default=None)


def _read(path: str) -> str:
    with open(path) as file:
        return file.read()


def _numbers(path: str) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


def _machine() -> Iterator[tuple[int, str]]:
    with suppress(OSError, KeyError, ValueError):
        kib = _numbers(_MEMINFO)
        yield (kib["MemAvailable"] + kib["SwapFree"]) * 1024, "on this machine"


def _cgroups() -> Iterator[tuple[int, str]]:
    for folder in cgroups.folders("memory"):
        for limit_file, usage_file, reclaimable in _V2, _V1:
            with suppress(OSError, KeyError, ValueError):  # ValueError: "max" means no limit
                limit = int(_read(f"{folder}/{limit_file}"))
                stat = _numbers(f"{folder}/memory.stat")
                used = int(_read(f"{folder}/{usage_file}")) - sum(stat[k] for k in reclaimable)
                yield max(limit - used, 0), f"under a cgroup limit of {limit} bytes"
