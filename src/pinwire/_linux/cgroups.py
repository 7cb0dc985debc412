"""Finds the directories that hold this process's cgroup limits, under cgroup v1 or v2."""

import os
from functools import cache

from pinwire._util.interrupts import reraise_interrupt

_OWN = "/proc/self"


def folders(controller: str) -> list[str]:
    """Returns the mounted directories of this process's cgroup and of its ancestors."""
    groups = {}
    for line in _lines(f"{_OWN}/cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = _parts(group)
    found = []
    for _, _, _, root, mount, *_, kind, _, options in _mounts(f"{_OWN}/mountinfo"):
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            group_parts, root_parts = groups[kind], _parts(root)
            is_inside = group_parts[: len(root_parts)] == root_parts
            inner = group_parts[len(root_parts) :] if is_inside else []
            found += [os.path.join(mount, *inner[:depth]) for depth in range(len(inner), -1, -1)]
    return found


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part]


@cache  # a host may have thousands of mounts, and every large allocation needs this list
def _mounts(path: str) -> list[list[str]]:
    return [line.split(" ") for line in _lines(path) if " - cgroup" in line]


def _lines(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read()).split("\n")[:-1]
    except OSError as error:
        reraise_interrupt(error)
        return []
