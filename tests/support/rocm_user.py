"""A user's HIP program, which knows nothing of pinwire. It runs on the double and on a GPU."""

import ctypes
import functools
from contextlib import contextmanager, suppress
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

from support.doubles import stalled

TO_DEVICE, TO_HOST, NON_BLOCKING, DISABLE_TIMING = 1, 2, 1, 2


@functools.cache
def library():
    """The HIP that is loaded, or the one beside the loaded HSA runtime, or the system's."""
    paths = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    names = [path for path in paths if path.name.startswith("libamdhip64")]
    for path in paths:
        if path.name.startswith("libhsa-runtime64"):
            names += [
                *path.parent.glob("libamdhip64.so*"),
                *path.parents[1].glob("libamdhip64.so*"),
            ]
    for name in names + [f"libamdhip64.so{suffix}" for suffix in (".6", ".7", ".5", "")]:
        with suppress(OSError):
            return ctypes.CDLL(name)
    raise OSError("there is no libamdhip64")


class User:
    def __init__(self, number=0):
        self.number, self.hip = number, library()
        self.call("hipSetDevice", number)

    def call(self, name, *args):
        status = self.hip.hipSetDevice(self.number) or getattr(self.hip, name)(*args)
        assert not status, f"{name} failed with status {status}"

    def allocate(self, nbytes):
        address = c_void_p()
        self.call("hipMalloc", byref(address), c_size_t(nbytes))
        return address.value

    def allocate_managed(self, nbytes):
        address = c_void_p()
        self.call("hipMallocManaged", byref(address), c_size_t(nbytes), 1)
        return address.value

    def free(self, address):
        self.call("hipFree", c_void_p(address))

    def allocate_host(self, nbytes):
        address = c_void_p()
        self.call("hipHostMalloc", byref(address), c_size_t(nbytes), 0)
        return address.value

    def free_host(self, address):
        self.call("hipHostFree", c_void_p(address))

    def write(self, address, data):
        self._copy(c_void_p(address), bytes(data), len(bytes(data)), TO_DEVICE, 0)

    def read(self, address, nbytes):
        return self.read_on(address, nbytes, 0)

    def new_stream(self):
        stream = c_void_p()
        self.call("hipStreamCreateWithFlags", byref(stream), NON_BLOCKING)
        return stream.value

    def fill_later(self, address, byte, nbytes, stream):
        self.call("hipMemsetAsync", c_void_p(address), byte, c_size_t(nbytes), c_void_p(stream))

    def order(self, first, second):
        """Makes the second stream wait for the first, as a DLPack producer does."""
        event = c_void_p()
        self.call("hipEventCreateWithFlags", byref(event), DISABLE_TIMING)
        self.call("hipEventRecord", event, c_void_p(first))
        self.call("hipStreamWaitEvent", c_void_p(second), event, 0)
        self.call("hipEventDestroy", event)

    def holding(self, stream):
        """Meanwhile, no queued work runs. This needs the double."""
        return stalled()

    @contextmanager
    def capturing(self, stream):
        """Captures a graph in the global mode, and fails if anything spoiled that."""
        self.call("hipStreamBeginCapture", c_void_p(stream), 0)
        yield
        self.call("hipStreamEndCapture", c_void_p(stream), byref(c_void_p()))

    def read_on(self, address, nbytes, stream):
        data = ctypes.create_string_buffer(nbytes)
        self._copy(data, c_void_p(address), nbytes, TO_HOST, stream)
        return data.raw

    def _copy(self, target, source, nbytes, kind, stream):
        self.call("hipMemcpyWithStream", target, source, c_size_t(nbytes), kind, c_void_p(stream))
        self.call("hipStreamSynchronize", c_void_p(stream))
