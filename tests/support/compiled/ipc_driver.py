"""Drives the IPC cache from Python, for its tests.

A key is (device, base, length, generation, handle). The opener is an object with
`open(key) -> (status, address)` and `close(key, address)`, which the caller keeps alive. Every
call gives up the GIL first, since the opener takes it under the cache's lock.
"""

import os

import cython
from cython import NULL, address, cast, p_char, p_void, pointer, size_t
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._devices.engine import MAX_HANDLE_BYTES
from cython.cimports.pinwire._memory.cache import mappings
from cython.cimports.pinwire._memory.cache.mappings import IpcCache, Key, Mapping


@cython.final
@cython.cclass
class Driver:
    def __init__(self, opener: object, max_entries: uint64_t, max_bytes: uint64_t) -> None:
        self.opener.open, self.opener.close = call_open, call_close
        self.opener.context = cast(p_void, opener)
        self.cache = mappings.new_cache(max_entries, max_bytes)
        if self.cache == NULL:
            raise MemoryError("cannot allocate an IPC cache")

    def acquire(self, fields: tuple) -> object:
        key = cython.declare(Key)
        handle: bytes
        key.device, key.base, key.length, key.generation, handle = fields
        key.handle_size = len(handle)
        memcpy(key.handle, cast(p_char, handle), min(len(handle), MAX_HANDLE_BYTES))
        cache = self.opened()
        held: Held = Held()
        with cython.nogil:
            error = mappings.acquire(
                cache, address(key), address(self.opener), address(held.mapping)
            )
        if error:
            raise OSError(error, os.strerror(error))
        held.address = cast(size_t, held.mapping.address)
        return held

    def forget(self, device: cython.int, base: uint64_t, generation: uint64_t) -> None:
        cache = self.opened()
        with cython.nogil:
            mappings.forget(cache, device, base, generation)

    def stats(self) -> dict:
        return self.opened().stats

    def close(self) -> None:
        cache, self.cache = self.cache, NULL
        with cython.nogil:
            mappings.close_cache(cache)

    def opened(self) -> pointer[IpcCache]:
        if self.cache == NULL:
            raise ValueError("the IPC cache is closed")
        return self.cache


@cython.final
@cython.cclass
class Held:
    def release(self) -> None:
        mapping: pointer[Mapping] = self.mapping
        if mapping == NULL:
            raise ValueError("the mapping has already been released")
        self.mapping = NULL
        with cython.nogil:
            mappings.release(mapping)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def call_open(context: p_void, key: pointer[Key], mapped: pointer[p_char]) -> cython.int:
    with cython.gil:
        status, where = cast(object, context).open(unpack(key))
        mapped[0] = cast(p_char, cast(size_t, where))
        return status


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def call_close(context: p_void, key: pointer[Key], mapped: p_char) -> cython.void:
    with cython.gil:
        cast(object, context).close(unpack(key), cast(size_t, mapped))


@cython.cfunc
def unpack(key: pointer[Key]) -> tuple:
    return key.device, key.base, key.length, key.generation, key.handle[: key.handle_size]
