"""io_uring's registered buffers, which pin pages as an RDMA card does and need no privileges.

I/O through a registration uses the pages that it pinned, whatever is mapped at the address now.
"""

import ctypes
import mmap
import os
import struct
import threading

_SETUP, _ENTER, _REGISTER = 425, 426, 427  # the same on every architecture
_REGISTER_BUFFERS2, _REGISTER_BUFFERS_UPDATE, _SPARSE = 15, 16, 1
_READ_FIXED, _WRITE_FIXED = 4, 5
_GET_EVENTS = 1
_SQES_OFFSET = 0x10000000

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.argtypes = [ctypes.c_long] * 7


def _call(number, *words):
    result = _libc.syscall(number, *words, *[0] * (6 - len(words)))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"io_uring: {os.strerror(code)}")
    return result


def _buffer(layout, *fields):
    return ctypes.create_string_buffer(struct.pack(layout, *fields))


class Ring:
    """`register` and `deregister` suit a RegistrationCache. A handle is the number of a slot."""

    def __init__(self, slots=2048):
        params = ctypes.create_string_buffer(120)
        self._fd = _call(_SETUP, 1, ctypes.addressof(params))
        self._sq_tail, self._sq_array = struct.unpack_from("4xI16xI", params, 40)
        self._cq_head, self._cq_tail, self._cqes = struct.unpack_from("II12xI", params, 80)
        self._completions = struct.unpack_from("I", params, 4)[0]
        self._rings = mmap.mmap(self._fd, self._sq_array + 4)
        self._sqe = mmap.mmap(self._fd, 64, offset=_SQES_OFFSET)
        self._file = os.memfd_create("uring")
        self._lock = threading.Lock()
        self._count = 0
        self._free = list(range(slots))
        self.pinned = {}  # the key in each slot
        table = _buffer("II3Q", slots, _SPARSE, 0, 0, 0)
        _call(_REGISTER, self._fd, _REGISTER_BUFFERS2, ctypes.addressof(table), 32)

    def register(self, key):
        """Pins `key.length` bytes at `key.address`."""
        slot = self._free.pop()
        try:
            self._update(slot, key.address, key.length)
        except OSError:
            self._free.append(slot)
            raise
        self.pinned[slot] = key
        return slot

    def deregister(self, slot):
        del self.pinned[slot]
        self._update(slot, 0, 0)
        self._free.append(slot)

    def read(self, slot, address, length):
        """The bytes that a device would read at `address`."""
        with self._lock:
            self._transfer(_WRITE_FIXED, slot, address, length)
            return os.pread(self._file, length, 0)

    def write(self, slot, address, data):
        """Writes at `address` as a device would."""
        with self._lock:
            os.pwrite(self._file, data, 0)
            self._transfer(_READ_FIXED, slot, address, len(data))

    def close(self):
        self._rings.close()
        self._sqe.close()
        os.close(self._file)
        os.close(self._fd)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _update(self, slot, address, length):
        part = _buffer("QQ", address, length)
        update = _buffer("IIQQII", slot, 0, ctypes.addressof(part), 0, 1, 0)
        _call(_REGISTER, self._fd, _REGISTER_BUFFERS_UPDATE, ctypes.addressof(update), 32)

    def _transfer(self, opcode, slot, address, length):
        self._sqe[:] = struct.pack("B3xi8xQI12xH22x", opcode, self._file, address, length, slot)
        place = self._cqes + 16 * (self._count % self._completions)
        self._count += 1
        struct.pack_into("I", self._rings, self._sq_tail, self._count)
        _call(_ENTER, self._fd, 1, 0, 0)
        while struct.unpack_from("I", self._rings, self._cq_tail)[0] != self._count:
            _call(_ENTER, self._fd, 0, 1, _GET_EVENTS)
        moved = struct.unpack_from("8xi", self._rings, place)[0]
        struct.pack_into("I", self._rings, self._cq_head, self._count)
        if moved != length:
            raise OSError(f"io_uring returned {moved} for a transfer of {length} bytes")
