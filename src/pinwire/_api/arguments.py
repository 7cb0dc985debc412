"""Checks the arguments that many calls share."""

import cython
from cython import address, pointer
from cython.cimports.cpython.long import PyLong_AsLongLongAndOverflow
from cython.cimports.libc.stdint import INT64_MAX, UINT32_MAX, UINT64_MAX, int64_t
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.pinwire._protocol.match_queue import Selector, Tag
from cython.cimports.pinwire._util.timeouts import read_span

from pinwire._util import deadline
from pinwire._util.integers import read_integer

TAG_BITS = 96


def read_tag(tag: pointer[Tag], value: object, name: str) -> cython.int:
    if type(value) is not int:
        value = read_integer(value, name)
    overflow: cython.int = 0
    small = PyLong_AsLongLongAndOverflow(value, address(overflow))
    if small >= 0:
        tag.low, tag.high = small, 0
    elif overflow > 0 and value.bit_length() <= TAG_BITS:
        tag.low, tag.high = value & UINT64_MAX, value >> 64
    else:
        shown = value if value.bit_length() < 1000 else "a huge number"
        raise ValueError(f"{name} must be from 0 to 2**96 - 1; got {shown}")
    return 0


def read_masked(selector: pointer[Selector], tag: object, mask: object) -> cython.int:
    selector.mask.low, selector.mask.high = UINT64_MAX, UINT32_MAX
    if mask is not None:
        read_tag(address(selector.mask), mask, "mask")
    if tag is None:
        selector.tag.low = selector.tag.high = selector.mask.low = selector.mask.high = 0
    else:
        read_tag(address(selector.tag), tag, "tag")
        selector.tag.low &= selector.mask.low
        selector.tag.high &= selector.mask.high
    return 0


def tag_to_int(tag: Tag) -> object:
    high: object = tag.high
    return high << 64 | tag.low if tag.high else tag.low


def read_timeout(timeout: object) -> int64_t:
    span = read_span(timeout)
    return span if span == 0 or span == INT64_MAX else now() + span


def read_poll_deadline(timeout: object) -> int64_t:
    """Like `read_deadline`, but a negative timeout is 0, as it is in `multiprocessing`."""
    if timeout is None:
        return INT64_MAX
    if type(timeout) is not float and type(timeout) is not int:
        timeout = deadline.to_seconds(timeout)
    return 0 if timeout < 0 else read_timeout(timeout)
