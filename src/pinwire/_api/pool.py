"""`empty`, `Pool` and `empty_cache`: arrays that peers on this host can map."""

import operator

import cython
import numpy as np
from cython import NULL, address, cast, pointer, sizeof
from cython.cimports import numpy as cnp
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.pinwire._api.arguments import read_deadline
from cython.cimports.pinwire._api.endpoint import reap_all
from cython.cimports.pinwire._api.ops import prepare_device
from cython.cimports.pinwire._api.pool import Shape
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import add
from cython.cimports.pinwire._linux.syscalls import MADV_POPULATE_WRITE, now
from cython.cimports.pinwire._memory.array.layout import MAX_AXES, overflows
from cython.cimports.pinwire._memory.array.ndarray import array_over
from cython.cimports.pinwire._memory.host import allocation, heap
from cython.cimports.pinwire._memory.host.allocation import Holder
from cython.cimports.pinwire._memory.host.heap import SizeClass
from cython.cimports.pinwire._protocol.progress import reaper
from cython.cimports.pinwire._protocol.progress.wait import MAX_SLEEP
from cython.cimports.posix.mman import madvise

from pinwire._devices.names import HOST, parse_device
from pinwire._memory.array import dtypes, frameworks
from pinwire._memory.device import allocators, strided
from pinwire._memory.device.backends import backend_for
from pinwire._memory.device.tensor import tensor_of
from pinwire._protocol.progress.thread import prepare_process
from pinwire._util.deadline import seconds_in
from pinwire.errors import LimitError

cnp.import_array()

MAX_IN_POOL = 2**20
LARGEST = cython.declare(int64_t, 2**60)
CPU = cython.declare(str, "cpu")
named_dtypes = cython.declare(dict, {})


def empty(shape: object, dtype: object = "float32", *, device: object = CPU) -> object:
    """Returns an array that peers on this host can map, with unspecified contents.

    It is a NumPy array on the host, and a `Tensor` on a device.
    """
    dtype = read_dtype(dtype)
    wanted = cython.declare(Shape)
    read_shape(address(wanted), shape, cast(cnp.dtype, dtype).itemsize)
    if device is not CPU and parse_device(device) != HOST:
        lengths = tuple([wanted.lengths[axis] for axis in range(wanted.ndim)])
        return tensor_of(strided.allocate(backend_for(device), lengths, dtype))
    look_after_heap()
    holder = allocation.hold(heap.size_class_for(wanted.nbytes), wanted.nbytes)
    return array_of(holder, address(wanted), dtype)


def from_handle(
    handle: object, shape: object, dtype: object, *, device: object = "neuron:0"
) -> object:
    """Returns a `Tensor` over the start of the application's `nrt_tensor_t`, without a copy.

    The application must not free that tensor until the `Tensor` and its views have been dropped.
    """
    dtype = read_dtype(dtype)
    wanted = cython.declare(Shape)
    read_shape(address(wanted), shape, cast(cnp.dtype, dtype).itemsize)
    lengths = tuple([wanted.lengths[axis] for axis in range(wanted.ndim)])
    return tensor_of(strided.borrow(backend_for(device), handle, lengths, dtype))


def empty_cache(timeout: object = 30.0) -> None:
    """Gives back the device memory that pinwire keeps, and has peers unmap this process's.

    Memory that a peer has mapped stays taken after it is freed. So call this after a framework has
    run out of memory, and then try again.
    """
    deadline = read_deadline(timeout)
    reap_all()  # finished sends may still hold their arrays
    allocators.recycler.flush()
    late = prepare_device.close_mappings(deadline)
    if late:
        raise TimeoutError(
            f"{', '.join([endpoint.name for endpoint in late])}: the peer did not close its "
            f"mappings within {seconds_in(timeout)} s; it may be stopped, or its GPU may be busy"
        )


@cython.final
@cython.no_gc
@cython.cclass
class Pool:
    """Pool(shape, dtype, count)

    `count` shared arrays, each handed out again when its last holder and reader have let go.
    """

    def __cinit__(self, shape: object, dtype: object, count: object) -> None:
        self.dtype = read_dtype(dtype)
        read_shape(address(self.shape), shape, cast(cnp.dtype, self.dtype).itemsize)
        try:
            count = operator.index(count)
        except TypeError:
            raise TypeError(f"count must be an integer; got {type(count).__name__}") from None
        if count < 1:
            raise ValueError(f"count must be 1 or more; got {count}")
        if count > MAX_IN_POOL:
            raise LimitError(f"a pool may hold {MAX_IN_POOL:,} arrays; got {count:,}")
        if count * self.shape.nbytes > LARGEST:
            raise MemoryError(f"cannot allocate {count} arrays of {self.shape.nbytes} bytes")
        self.count = count
        self.open()

    def open(self) -> cython.int:
        """Takes all the memory now, so that a shortage shows here and not in a later `get`."""
        look_after_heap()
        allocation.check_room(self.count * self.shape.nbytes)
        size: uint64_t = max(self.shape.nbytes, 1)
        size_class = heap.open_size_class(size, self.count)
        if size_class == NULL:
            raise MemoryError(f"cannot allocate {sizeof(SizeClass)} bytes for a pool")
        self.size_class, self.generation = size_class, fork.generation
        holders = [allocation.hold(size_class, size) for _ in range(self.count)]
        holder: Holder
        for holder in holders if size >= 64 << 10 else ():
            # Prefault, or the first write to each array would fault on every page. An old kernel
            # rejects the call, which is harmless.
            with cython.nogil:
                madvise(holder.cell.data, size, MADV_POPULATE_WRITE)
            PyErr_CheckSignals()
        holder = None
        holders.clear()
        return 0

    def get(self, timeout: object = None) -> object:
        """Returns an array with unspecified contents, or raises TimeoutError if none is freed."""
        deadline = read_deadline(timeout)
        if self.generation != fork.generation:
            self.open()  # a forked child gets arrays of its own
        holder = allocation.hold(self.size_class, self.shape.nbytes)
        if holder is None:
            holder = self.wait(deadline)
        if holder is None:
            seconds = seconds_in(timeout)
            raise TimeoutError(f"the pool's {self.count} arrays stayed in use for {seconds} s")
        return array_of(holder, address(self.shape), own_copy(self.dtype))

    def wait(self, deadline: int64_t) -> Holder:
        """Waits for a free array, and reaps finished sends, since they may still hold one."""
        add(address(reaper.waiters), 1)
        try:
            while True:
                reap_all()
                holder = allocation.hold(self.size_class, self.shape.nbytes)
                left: int64_t = min(deadline - now(), cast(int64_t, MAX_SLEEP))
                if holder is not None or left <= 0:
                    return holder
                with cython.nogil:
                    heap.wait(self.size_class, left)
                PyErr_CheckSignals()
        finally:
            add(address(reaper.waiters), -1)

    def __reduce__(self) -> tuple:
        """Like a forked child, another process gets a pool of its own."""
        shape = [self.shape.lengths[axis] for axis in range(self.shape.ndim)]
        return Pool, (shape, self.dtype, self.count)

    def __dealloc__(self) -> None:
        if self.size_class != NULL and self.generation == fork.generation:
            heap.close_size_class(self.size_class)


@cython.cfunc
def own_copy(dtype: cnp.dtype) -> object:
    """Copies a structured dtype, so that renaming its fields cannot affect other arrays."""
    return dtype.newbyteorder("|") if cnp.PyDataType_HASFIELDS(dtype) else dtype


@cython.cfunc
def read_dtype(dtype: object) -> object:
    is_name: cython.bint = type(dtype) is str or type(dtype) is type
    found = named_dtypes.get(dtype) if is_name else None
    if found is not None:
        return found
    if isinstance(dtype, cnp.dtype):
        found = dtype
    elif frameworks.is_instance(dtype, "torch", "dtype"):
        found = frameworks.numpy_dtype(dtype)
    else:
        found = dtypes.named(dtype) if type(dtype) is str and dtype.isidentifier() else None
        found = np.dtype(dtype) if found is None else found
    if found is None or found.hasobject or found.subdtype is not None or not found.itemsize:
        raise TypeError(f"a shared array needs a dtype of plain data, with a size; got {dtype!r}")
    if is_name and found.names is None and len(named_dtypes) < 256:
        named_dtypes[dtype] = found
    return found


@cython.cfunc
@cython.exceptval(-1, check=False)
def read_shape(shape: pointer[Shape], value: object, itemsize: int64_t) -> cython.int:
    try:
        if type(value) is int:
            lengths = (value,)
        elif type(value) is tuple or np.iterable(value):
            lengths = tuple(value)
        else:
            lengths = (value,)
        if len(lengths) > MAX_AXES:
            raise ValueError(f"a shape may have {MAX_AXES} dimensions; got {len(lengths)}")
        shape.ndim = len(lengths)
        for axis in range(shape.ndim):
            length = lengths[axis]
            shape.lengths[axis] = length if type(length) is int else operator.index(length)
    except TypeError:
        raise TypeError(f"shape must be an integer or a sequence of them; got {value!r}") from None
    except OverflowError:
        raise ValueError(f"a length in the shape {value!r} is out of range") from None
    nbytes: int64_t = itemsize
    too_large: cython.bint = False
    for axis in range(shape.ndim):
        if shape.lengths[axis] < 0:
            raise ValueError(f"a shape has no negative lengths; got {value!r}")
        too_large |= overflows(nbytes, shape.lengths[axis], address(nbytes))
    if too_large or nbytes > LARGEST:
        raise MemoryError(f"cannot allocate an array of shape {value!r} and {itemsize}-byte items")
    shape.nbytes = nbytes
    return 0


@cython.cfunc
def array_of(holder: Holder, shape: pointer[Shape], dtype: object) -> object:
    return array_over(holder.cell.data, holder, dtype, shape.ndim, shape.lengths, NULL, True)


@cython.cfunc
@cython.exceptval(-1, check=False)
def look_after_heap() -> cython.int:
    """Starts the progress thread, which returns the heap's idle memory to the system."""
    if heap.timer < 0:
        prepare_process()
    return 0
