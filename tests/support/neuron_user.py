"""A program's own use of libnrt, without pinwire. Neuron has no streams."""

import ctypes
from ctypes import byref, c_size_t, c_void_p

UNINITIALIZED = 13


class User:
    """It holds the handles, so it reads only what it allocated itself."""

    def __init__(self, number=0):
        self.number, self.tensors = number, {}
        self.nrt = ctypes.CDLL("libnrt.so.1")
        self.nrt.nrt_tensor_get_va.restype = c_void_p

    def allocate(self, nbytes):
        handle = c_void_p()
        arguments = 0, self.number, c_size_t(nbytes), b"user", byref(handle)
        status = self.nrt.nrt_tensor_allocate(*arguments)
        if status == UNINITIALIZED:
            assert self.nrt.nrt_init(1, b"", b"") == 0
            status = self.nrt.nrt_tensor_allocate(*arguments)
        assert status == 0
        address = self.nrt.nrt_tensor_get_va(handle)
        self.tensors[address] = handle, nbytes
        return address

    def free(self, address):
        self.nrt.nrt_tensor_free(byref(self.tensors.pop(address)[0]))

    def write(self, address, data):
        """Also reaches tensors that others allocated."""
        size = c_size_t(len(data))
        if found := self._locate(address):
            assert self.nrt.nrt_tensor_write(found[0], bytes(data), found[1], size) == 0
        else:
            assert self.nrt.nrt_memcpy_to_device(c_void_p(address), bytes(data), size) == 0

    def read(self, address, nbytes):
        handle, offset = self._locate(address)
        data = ctypes.create_string_buffer(nbytes)
        assert self.nrt.nrt_tensor_read(handle, data, offset, c_size_t(nbytes)) == 0
        return data.raw

    def _locate(self, address):
        for base, (handle, nbytes) in self.tensors.items():
            if base <= address < base + nbytes:
                return handle, c_size_t(address - base)
        return None
