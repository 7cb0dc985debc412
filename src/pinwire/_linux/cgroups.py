"""Finds the directories that hold this process's cgroup limits, under cgroup v1 or v2."""

import os
from functools import cache
from pathlib import Path

from pinwire._util.interrupts import reraise_interrupt

_OWN = Path("/proc/self")


def folders(controller: str) -> list[Path]:
    """Returns the mounted directories of this process's cgroup and of its ancestors."""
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


@cache  # a host may have thousands of mounts, and every large allocation needs this list
def _mounts(path: Path) -> list[list[str]]:
    return [line.split(" ") for line in _lines(path) if " - cgroup" in line]


def _lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).split("\n")[:-1]
    except OSError as error:
        reraise_interrupt(error)
        return []
