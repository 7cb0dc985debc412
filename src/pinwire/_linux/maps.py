"""The mappings of this process, as the kernel lists them."""

import array
import bisect
import errno
import fcntl
import re
import struct
from typing import NamedTuple

from pinwire._util.interrupts import reraise_interrupt

PATH = "/proc/self/maps"

_PROCMAP_QUERY = 0xC0686611  # from Linux 6.11
_QUERY = struct.Struct("9Q4I2Q")
_NAME_BYTES = 4096
_CHUNK = 4096  # the kernel gives about a page of lines to each read
_LINE = re.compile(rb"(?m)^(\w+)-(\w+) (\S+) \S+ \S+ (\d+) *(.*)")
_SHARED_ANONYMOUS = (b"/dev/zero (deleted)", b"[anon_shmem:")


class Vma(NamedTuple):
    start: int
    end: int
    inode: int  # 0 for private anonymous memory
    shared_anonymous: bool


def covering(start: int, end: int) -> list[Vma]:
    """The mappings that hold a range, in order. Empty if any of the range is not mapped."""
    found: list[Vma] = []
    # Use a file object: a raw descriptor would leak if Ctrl-C came just after the open.
    with open(PATH, "rb", buffering=0) as file:
        try:
            while start < end:
                found.append(_query(file.fileno(), start))
                start = found[-1].end
            return found
        except OSError as error:
            reraise_interrupt(error)
            if error.errno == errno.ENOENT:
                return []
    for region in _parse(_read_near(start, end)):
        if region.start <= start < min(region.end, end):
            found.append(region)
            start = region.end
    return found if start >= end else []


def parts(start: int, end: int, rights: str = "") -> list[tuple[int, int]]:
    """Returns the mapped parts of a range.

    If `rights` is given, such as "rw", only parts with at least one of those permissions count.
    """
    found = []
    for first, last, granted, *_ in _LINE.findall(_read()):
        low, high = max(int(first, 16), start), min(int(last, 16), end)
        if low < high and (not rights or set(rights) & set(granted.decode())):
            found.append((low, high))
    return found


def allows(start: int, end: int, rights: str) -> bool:
    """Whether every byte of the range has at least one of the permissions in `rights`."""
    return sum(high - low for low, high in parts(start, end, rights)) == end - start


def shared_anonymous_inodes() -> set[int]:
    text = _read()
    if not any(name in text for name in _SHARED_ANONYMOUS):
        return set()
    return {region.inode for region in _parse(text) if region.shared_anonymous}


def _query(fd: int, address: int) -> Vma:
    name = array.array("B", bytes(_NAME_BYTES))
    request = _QUERY.pack(_QUERY.size, 0, address, *[0] * 8, len(name), 0, name.buffer_info()[0], 0)
    reply = _QUERY.unpack(fcntl.ioctl(fd, _PROCMAP_QUERY, request))
    return Vma(reply[3], reply[4], reply[8], name.tobytes().startswith(_SHARED_ANONYMOUS))


def _read() -> bytes:
    with open(PATH, "rb") as file:
        return file.read()


def _read_near(start: int, end: int) -> bytes:
    """Returns a few lines, which include all that overlap the range.

    The kernel formats only what is read, in order of address, and parsing costs more still.
    """
    text = b""
    with open(PATH, "rb", buffering=0) as file:
        while chunk := file.read(_CHUNK):
            text += chunk
            last_end = text.rfind(b"\n")
            if last_end < 0:
                continue
            reached = _end_at(text, text.rfind(b"\n", 0, last_end) + 1)
            if reached <= start:
                text = text[last_end + 1 :]
            elif reached >= end:
                break
    lines = text.split(b"\n")[:-1]
    first = bisect.bisect_right(lines, start, key=_end_at)
    return b"\n".join(lines[first : bisect.bisect_left(lines, end, key=_end_at) + 1])


def _end_at(text: bytes, offset: int = 0) -> int:
    """The end of the mapping whose line starts at the offset."""
    return int(text[text.index(b"-", offset) + 1 : text.index(b" ", offset)], 16)


def _parse(text: bytes) -> list[Vma]:
    return [
        Vma(int(start, 16), int(end, 16), int(inode), name.startswith(_SHARED_ANONYMOUS))
        for start, end, _, inode, name in _LINE.findall(text)
    ]
