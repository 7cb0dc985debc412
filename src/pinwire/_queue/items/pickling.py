"""Pickles an item with the protocol and the reducers of `multiprocessing`.

Arrays stay out of the stream, which names each by its number. Tensors differ from the standard
module's in one way: those that are not in shared memory already are copied, and not moved there.
"""

import copyreg
import pickle
import sys
import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from pinwire._codec.values import pickled_tensors
from pinwire._queue.items import tensors
from pinwire._queue.items.shared_arrays import Loans, view_of

MIN_OUTSIDE = 4096  # bytes; NumPy pickles a smaller array of an unusual dtype itself

_reducers: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
_loading = threading.local()  # `.item` is the arrays, tensors and cells of the item being loaded


def reducers() -> dict[type, Any]:
    """A copy of the dispatch table that `multiprocessing` would use now."""
    return copyreg.dispatch_table | _reducers


class _File:
    __slots__ = ("write",)
    write: Any


class _Writer:
    def __init__(self, loans: Loans | None) -> None:
        self.arrays: list[Any] = []
        self.tensors: list[pickled_tensors.Member] = []
        self._loans = loans
        self._lends_writable = False

    def dump(self, value: object) -> list[bytes]:
        chunks: list[bytes] = []
        file = _File()
        file.write = chunks.append  # a large bytes object comes as it is, and so is not copied
        pickler = pickle.Pickler(file)
        table = reducers()
        table.setdefault(np.ndarray, self._reduce_array)
        if (torch := sys.modules.get("torch")) and getattr(torch, "Tensor", None) in table:
            table[torch.Tensor] = table[torch.nn.Parameter] = self._reduce_tensor
            table[torch.UntypedStorage] = _reduce_storage
        pickler.dispatch_table = table
        pickler.dump(value)
        return chunks

    def dump_tensors(self) -> list[bytes]:
        """Which tensors share memory is known only at the end, so they have a second pickle."""
        entries: list[object] = []

        def add_entry(tensor: object, may_tie: bool) -> int:
            entries.append(tensors.to_array(tensor))
            return len(entries) - 1

        pickled_tensors.add_all(self.tensors, add_entry)
        self._lends_writable = True  # PyTorch has no read-only tensors
        return self.dump((entries, [recipe[1:] for _, recipe in self.tensors]))

    def _reduce_array(self, array: Any) -> Any:
        dtype = array.dtype
        if dtype.hasobject:
            return array.__reduce__()
        if self._loans is not None and (place := self._loans.place_of(array)):
            return _view, (*place, array.shape, array.strides, dtype, self._lends_writable)
        if not dtype.isnative:
            return array.__reduce__()  # which swaps the bytes
        if dtype.num in _PLAIN and dtype.metadata is None and dtype.names is None:
            self.arrays.append(array)
            return _array, (len(self.arrays) - 1,)
        if array.nbytes < MIN_OUTSIDE:
            return array.__reduce__()
        self.arrays.append(array.ravel("F" if array.flags.fnc else "C").view(np.uint8))
        return _array_as, (len(self.arrays) - 1, array.shape, dtype, array.flags.fnc)

    def _reduce_tensor(self, tensor: Any) -> Any:
        if not tensors.is_copied(tensor):
            return _reducers[type(tensor)](tensor)
        self.tensors.append((tensor, [None, None]))
        return _tensor, (len(self.tensors) - 1,)


_PLAIN = frozenset(np.dtype(code).num for code in "?bBhHiIlLqQefdgFDG")


def _reduce_storage(storage: Any) -> Any:
    """Serves the tensors that PyTorch takes apart itself, such as sparse ones and subclasses."""
    if storage.device.type != "cpu" or storage.is_shared() or not storage.nbytes():
        return _reducers[type(storage)](storage)
    return tensors.to_storage, (tensors.bytes_of(storage),)


def dump(value: object, loans: Loans | None) -> tuple[list[Any], tuple[list[bytes], list[bytes]]]:
    """Returns the arrays, and the chunks of two pickles: the tensors' if any, and the value's."""
    writer = _Writer(loans)
    stream = writer.dump(value)
    return writer.arrays, (writer.dump_tensors() if writer.tensors else [], stream)


def load(stream: memoryview, recipes: memoryview | None, arrays: list[Any], cells: Any) -> object:
    made: list[object] = []
    outer = getattr(_loading, "item", None)  # unpickling may get another item
    _loading.item = arrays, made, cells
    try:
        if recipes is not None:
            entries, details = pickle.loads(recipes)
            entries = [tensors.from_array(*entry) for entry in entries]
            made += (pickled_tensors.make(entries[entry], *rest) for entry, *rest in details)
        return pickle.loads(stream)
    finally:
        _loading.item = outer


def _array(number: int) -> object:
    return _loading.item[0][number]


def _array_as(number: int, shape: tuple[int, ...], dtype: Any, is_fortran: bool) -> object:
    return np.ndarray(shape, dtype, _loading.item[0][number], order="F" if is_fortran else "C")


def _tensor(number: int) -> object:
    return _loading.item[1][number]


def _view(cell: int, *layout: Any) -> object:
    return view_of(_loading.item[2][cell], *layout)
