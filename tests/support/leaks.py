"""What this process holds that pinwire could have left behind."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

# Started on first need, and kept for the life of the process.
LIBRARY_THREADS = {
    "pinwire-io",
    "pinwire-listen",
    "pinwire-handlers",
    "pinwire-monitor",
    "pinwire-reap",
}


def descriptors():
    """Counts by what they refer to, without inode numbers."""
    found = Counter()
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # the listing's own
            target = os.readlink(f"/proc/self/fd/{name}")
            found[target.split(":[")[0] if target.startswith(("socket", "pipe")) else target] += 1
    return found


def mappings(pid="self"):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    names = [line.split(maxsplit=5)[5] for line in lines if "memfd:" in line]
    return Counter(name for name in names if "pinwire-libfabric" not in name)  # it stays loaded


def native_threads():
    """Counts by name, of the threads that pinwire names."""
    found = Counter()
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            name = (task / "comm").read_text().strip()
            if name.startswith("pinwire-"):
                found[name] += 1
    return found
