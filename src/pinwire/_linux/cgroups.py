"""Where the limits of this process's control groups are, in both cgroup versions."""

import os
from functools import cache
from pathlib import Path

from pinwire._util.interrupts import reraise_interrupt

_OWN = Path("/proc/self")


def folders(controller: str) -> list[Path]:
    """Those of this process's group and the groups above it, as far as they are mounted."""
    groups = {}
    for line in _lines(_OWN / "cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(group)
    found = []
    for _, _, _, root, mount, *_, kind, _, options in _mounts(_OWN / "mountinfo"):
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            inner = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else Path()
            found += [Path(mount, folder) for folder in (inner, *inner.parents)]
    return found


@cache  # a host may have thousands of mounts, and every large allocation asks
def _mounts(path: Path) -> list[list[str]]:
    return [line.split(" ") for line in _lines(path) if " - cgroup" in line]


def _lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).split("\n")[:-1]
    except OSError as error:
        reraise_interrupt(error)
        return []
