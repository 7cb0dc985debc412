"""Keeps shared arrays shared when they go to a process that is not forked.

A reducer for arrays would change the standard module. So a process pickles itself with a pickler
of its own, inside the standard one's stream.
"""

import io
import pickle
import sys
import weakref
from multiprocessing import context
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any, SupportsIndex

import numpy as np

from pinwire._queue.descriptor import OwnedDescriptor
from pinwire._queue.items import cells, tensors
from pinwire._queue.items.shared_arrays import array_in, span_of


class _SharesArrays:
    """A mixin for a class of processes."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if context.get_spawning_popen() is None:
            return super().__reduce_ex__(protocol)
        file = io.BytesIO()
        _Pickler(file, protocol).dump(self)
        return pickle.loads, (file.getvalue(),)


class Process(_SharesArrays, context.Process):
    """A process of the program's start method."""


class SpawnProcess(_SharesArrays, context.SpawnProcess):
    pass


class ForkServerProcess(_SharesArrays, context.ForkServerProcess):
    pass


class _Arena:
    """An arena of the shared heap, as this process sees it."""

    def __init__(self, fd: int, start: int, length: int) -> None:
        self.fd, self.start, self.length = fd, start, length

    def __reduce__(self) -> tuple[Any, ...]:
        return _InheritedArena, (DupFd(self.fd), self.length)


class _InheritedArena(_Arena):
    """Keeps its descriptor, so that its arrays stay shared with this process's own children."""

    def __init__(self, copy: Any, length: int) -> None:
        self._descriptor = OwnedDescriptor.from_copy(copy)
        self.mapping = cells.ArenaMapping(self._descriptor.fd, 0, length)
        super().__init__(self._descriptor.fd, self.mapping.start, length)
        _inherited.add(self)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": (self.length,), "typestr": "u1", "data": (self.start, False)}


_inherited: weakref.WeakSet[_InheritedArena] = weakref.WeakSet()


class _Pickler(ForkingPickler):
    def __init__(self, file: io.BytesIO, protocol: SupportsIndex) -> None:
        super().__init__(file)
        self._protocol = protocol
        self._arenas: dict[int, _Arena] = {}  # one object for each, so one descriptor is passed
        self._storage_class = getattr(sys.modules.get("torch"), "UntypedStorage", None)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _SharesArrays):  # any others stay in this stream too
            return super(_SharesArrays, value).__reduce_ex__(self._protocol)
        if type(value) is np.ndarray and (found := self._find(value)):
            return _array_of, (
                *found,
                value.shape,
                value.strides,
                value.dtype,
                value.flags.writeable,
            )
        if type(value) is self._storage_class and value.device.type == "cpu" and value.nbytes():
            array = tensors.bytes_of(value)
            if self._find(array):
                return tensors.to_storage, (array,)
        return NotImplemented

    def _find(self, array: Any) -> tuple[_Arena, int] | None:
        """The array's arena and its offset there, if it is shared."""
        if not array.size or array.dtype.hasobject:
            return None
        start, low, high = span_of(array)
        own = cells.bequeath(low)
        for arena in [_Arena(*own)] if own else list(_inherited):
            if arena.start <= low and high <= arena.start + arena.length:
                return self._arenas.setdefault(arena.start, arena), start - arena.start
        return None


def _array_of(arena: _InheritedArena, *layout: Any) -> object:
    return array_in(np.asarray(arena), *layout)
