"""Detects, without the GIL, that PyTorch has moved or freed the memory of a storage.

A reference to a storage does not keep its memory in place: `resize_`, `share_memory_` and FSDP
replace it. PyTorch can forbid only `resize_`, and only permanently.
"""

import cython
from cython import address, bint, cast, pointer, sizeof
from cython.cimports.libc.stdint import uint64_t, uintptr_t
from cython.cimports.pinwire._memory.device.device_arrays import DeviceArray
from cython.cimports.pinwire._memory.inspection import storage_type
from cython.cimports.pinwire._memory.storages import WORDS_SEARCHED, Watch
from cython.cimports.pinwire._util.buffer import Buffer, extend_or_raise

word_number = cython.declare(cython.int, -1)


def watch(holders: list, bare: object, watches: pointer[Buffer]) -> cython.int:
    """Watches the storages among `holders` or, if that is None, the single holder `bare`."""
    if storage_type is None:
        return 0
    if holders is None:
        return watch_one(bare, watches)
    for holder in holders:
        watch_one(holder, watches)
    return 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def watch_one(holder: object, watches: pointer[Buffer]) -> cython.int:
    found = cython.declare(Watch)
    if locate(holder, address(found)):
        cast(pointer[Watch], extend_or_raise(watches, sizeof(Watch)))[0] = found
    return 0


def locate(holder: object, found: pointer[Watch]) -> bint:
    """Finds a storage's data pointer. Returns False if it cannot, or the holder is no storage."""
    global word_number
    if type(holder) is DeviceArray:
        holder = cast(DeviceArray, holder).owner
    if type(holder) is not storage_type:
        return False
    words = cast(pointer[uint64_t], cast(uintptr_t, holder._cdata))
    if word_number < 0:  # the C++ layout is private, so find the data pointer by its value
        start: uint64_t = holder.data_ptr()
        for number in range(WORDS_SEARCHED - 1, -1, -1):
            if start and words[number] == start:
                word_number = number
    if word_number >= 0:
        found[0] = Watch(words + word_number, words[word_number])
    return word_number >= 0
