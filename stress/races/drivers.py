"""Drives a ring and an IPC cache without the GIL, which would put all accesses in order."""

import cython
from cython import NULL, address, cast, p_char, p_int, p_void, pointer, sizeof
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.libc.string import memset
from cython.cimports.pinwire._memory.cache import mappings
from cython.cimports.pinwire._memory.cache.mappings import Key, Mapping, Opener
from cython.cimports.pinwire._transport.shm import ring
from cython.cimports.posix.unistd import usleep


def mix(number: uint64_t) -> uint64_t:
    return number * 1103515245 // 8192


class Lane:
    """Both ends in one mapping, as the sanitizer takes two mappings of a page for two pages."""

    def __init__(self, capacity: uint32_t):
        self.writer.data = cast(p_char, calloc(1, capacity))
        self.writer.tail = address(self.tail)
        self.writer.capacity, self.writer.batch = capacity, capacity // 8
        self.reader = self.writer

    def __dealloc__(self):
        free(self.writer.data)

    def write(self, frames: uint64_t, largest: uint32_t):
        number: uint64_t
        size: uint32_t
        frame: p_char
        with cython.nogil:
            for number in range(frames):
                size = ring.PREFIX + mix(number) % largest
                frame = ring.reserve_frame(address(self.writer), size)
                while frame == NULL:
                    usleep(1)
                    frame = ring.reserve_frame(address(self.writer), size)
                memset(frame, number % 127, size)
                ring.commit_frame(address(self.writer), size)
                ring.prepare_next(address(self.writer))

    def read(self, frames: uint64_t, largest: uint32_t):
        """Returns how many frames were wrong."""
        number: uint64_t
        size: uint32_t
        frame: p_char
        wrong: uint64_t = 0
        with cython.nogil:
            for number in range(frames):
                size = ring.next_size(address(self.reader))
                while not size:
                    usleep(1)
                    size = ring.next_size(address(self.reader))
                frame = self.reader.data + self.reader.offset + ring.PREFIX
                wrong += (
                    size != ring.PREFIX + mix(number) % largest
                    or not ring.lies_within(address(self.reader), size)
                    or frame[0] != cast(cython.char, number % 127)
                    or frame[size - 1] != frame[0]
                )
                ring.consume_frame(address(self.reader), size)
        return wrong


def open_mapping(context: p_void, key: pointer[Key], mapped: pointer[p_char]) -> cython.int:
    cast(p_int, context)[0] += 1
    mapped[0] = cast(p_char, calloc(1, 8))
    cast(pointer[uint64_t], mapped[0])[0] = key.base + key.generation
    return 0


def close_mapping(context: p_void, key: pointer[Key], mapped: p_char) -> cython.void:
    cast(p_int, context)[0] -= 1
    free(mapped)


class Mappings:
    """A cache too small for its keys, which change their generation now and then."""

    def __init__(self):
        self.cache = mappings.new_cache(4, 1 << 20)

    def close(self):
        mappings.close_cache(self.cache)

    def use(self, first: uint64_t, last: uint64_t):
        """Returns how many mappings were wrong."""
        key = cython.declare(Key)
        mapping = cython.declare(pointer[Mapping])
        opener = cython.declare(Opener)
        opener.open, opener.close, opener.context = (
            open_mapping,
            close_mapping,
            address(self.opened),
        )
        memset(address(key), 0, sizeof(Key))
        number: uint64_t
        wrong: uint64_t = 0
        with cython.nogil:
            for number in range(first, last):
                key.base, key.length = 4096 * (1 + mix(number) % 6), 4096
                key.generation = number // 100 % 2
                if mappings.acquire(self.cache, address(key), address(opener), address(mapping)):
                    wrong += 1
                    continue
                if number % 7 == 0:
                    mappings.forget(self.cache, 0, key.base, key.generation)
                wrong += cast(pointer[uint64_t], mapping.address)[0] != key.base + key.generation
                mappings.release(mapping)
        return wrong
