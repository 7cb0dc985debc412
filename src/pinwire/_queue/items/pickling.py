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
from pinwire._memory.device import placement
from pinwire._memory.device.tensor import Tensor
from pinwire._queue.items import tensors
from pinwire._queue.items.shared_arrays import Loans, view_of

MAX_REUSED = 2048  # bytes; a pickler that has written more is not used again
MIN_OUTSIDE = 4096  # bytes; NumPy pickles a smaller array of an unusual dtype itself

_PLAIN = frozenset(np.dtype(code).num for code in "?bBhHiIlLqQefdgFDG")
_reducers: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
_idle: dict[str, "_Writer"] = {}
_loading = threading.local()  # `.item` is the arrays, tensors and cells of the item being loaded


class _File:
    __slots__ = ("write",)
    write: Any


class _Writer:
    """A pickler and its reducers, which take longer to set up than a small item takes to pickle."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.tensors: list[pickled_tensors.Member] = []
        self.loans: Loans | None = None
        self.lends_writable = False
        self.chunks: list[Any] = []
        self.reducers = dict(copyreg.dispatch_table), dict(_reducers)
        table = {np.ndarray: self._reduce_array, Tensor: placement.reduce_tensor}
        table |= self.reducers[0] | self.reducers[1]
        if (torch := sys.modules.get("torch")) and getattr(torch, "Tensor", None) in table:
            table[torch.Tensor] = table[torch.nn.Parameter] = self._reduce_tensor
            table[torch.UntypedStorage] = _reduce_storage
        file = _File()
        file.write = self.chunks.append  # a large bytes object comes as it is, without a copy
        self.pickler = pickle.Pickler(file)
        self.pickler.dispatch_table = table

    def dump(self, value: object) -> list[Any]:
        self.pickler.dump(value)
        self.pickler.clear_memo()
        chunks = self.chunks.copy()
        self.chunks.clear()
        if len(chunks) > 1:  # protocol 5 writes a large buffer as it is, whatever its shape
            return [part.raw() if type(part) is pickle.PickleBuffer else part for part in chunks]
        return chunks

    def dump_tensors(self) -> list[bytes]:
        """Which tensors share memory is known only at the end, so they have a second pickle."""
        entries: list[object] = []

        def add_entry(tensor: object, may_tie: bool) -> int:
            entries.append(tensors.to_array(tensor))
            return len(entries) - 1

        pickled_tensors.add_all(self.tensors, add_entry)
        self.lends_writable = True  # PyTorch has no read-only tensors
        return self.dump((entries, [recipe[1:] for _, recipe in self.tensors]))

    def _reduce_array(self, array: Any) -> Any:
        dtype = array.dtype
        if dtype.hasobject:
            return array.__reduce__()
        if self.loans is not None and (place := self.loans.place_of(array)):
            return _view, (*place, array.shape, array.strides, dtype, self.lends_writable)
        if not dtype.isnative:
            # NumPy swaps the bytes, unless the protocol is 5, as it is since Python 3.14.
            return array.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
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


def _reduce_storage(storage: Any) -> Any:
    """Serves the tensors that PyTorch takes apart itself, such as sparse ones and subclasses."""
    if storage.device.type != "cpu" or storage.is_shared() or not storage.nbytes():
        return _reducers[type(storage)](storage)
    return tensors.to_storage, (tensors.bytes_of(storage),)


def dump(value: object, loans: Loans | None) -> tuple[list[Any], tuple[list[bytes], list[bytes]]]:
    """Returns the arrays, and the chunks of two pickles: the tensors' if any, and the value's."""
    writer = _idle.pop("writer", None) or _Writer()  # nested calls and threads make their own
    is_reusable = False
    try:
        if writer.reducers != (copyreg.dispatch_table, _reducers):
            del writer.pickler
            writer = _Writer()
        writer.loans = loans
        stream = writer.dump(value)
        pickles = writer.dump_tensors() if writer.tensors else [], stream
        # Clearing a memo takes as long as its largest size ever.
        is_reusable = len(stream) == 1 and len(stream[0]) < MAX_REUSED and not writer.tensors
        return writer.arrays, pickles
    finally:
        if is_reusable and not _idle:
            writer.arrays, writer.loans = [], None
            _idle["writer"] = writer
        else:
            vars(writer).pop("pickler", None)  # ends a cycle that would keep the value's arrays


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
