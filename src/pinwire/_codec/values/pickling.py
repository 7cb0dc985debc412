"""The single pickle stream of a message, with the semantics of `multiprocessing.Pipe`.

Arrays stay out of it. The stream names each by a number, and a recipe of that number says how to
make it from an entry of the message. Large buffers and byte strings are entries too.
"""

import copyreg
import io
import pickle
import sys
from collections.abc import Container, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any

import numpy as np

from pinwire._codec.values import pickled_tensors
from pinwire._codec.values.pickled_tensors import AddEntry
from pinwire._memory.array import dtypes, frameworks
from pinwire._util.interrupts import reraise_interrupt, suppress

LARGE_BUFFER = 16 << 10
LARGE_CHUNK = 256 << 10  # well above the 64 KiB at which pickle ends a frame

# A recipe is a list: one of these kinds, the entry, the entries outside the stream that are the
# same object, and any details of that kind.
AS_IT_IS, TRANSPOSED, WEAK, TENSOR = range(4)


def _array(number: int) -> object:
    """A placeholder in the stream, which `_Unpickler.find_class` replaces with its own lookup."""
    raise pickle.UnpicklingError("only pinwire can read this stream")


def _set_attributes(value: object, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


class _Writer:
    def __init__(self, add_entry: AddEntry, arrays: Sequence[object]) -> None:
        self._add_entry = add_entry
        # The entries outside the stream, by their array's id.
        self._entries: dict[int, list[int]] = {}
        for entry, array in enumerate(arrays):
            self._entries.setdefault(id(array), []).append(entry)
        self._chunks: list[Any] = []
        self._buffers: list[int] = []
        self._recipes: list[list[Any]] = []
        self._tensors: list[tuple[Any, list[Any]]] = []
        # A bytearray or CuPy array that is also outside the stream is named by a persistent id.
        # Pickle calls no reducer for a bytearray, and CuPy's own reducer suits any other CuPy
        # array.
        self._others = {
            id(array): self._recipe(AS_IT_IS, entry, array)[1][0]
            for entry, array in enumerate(arrays)
            if type(array) is bytearray or frameworks.is_instance(array, "cupy", "ndarray")
        }

    def pickler(self) -> pickle.Pickler:
        file = SimpleNamespace(write=self._chunks.append)
        kind = _IdentifyingPickler if self._others else pickle.Pickler
        pickler = kind(file, protocol=5, buffer_callback=self._is_in_band)
        if isinstance(pickler, _IdentifyingPickler):
            pickler.numbers = self._others
        # PyTorch's reducers would move the sender's tensors to shared memory.
        reducers = copyreg.dispatch_table | {
            kind: reduce
            for kind, reduce in ForkingPickler._extra_reducers.items()  # type: ignore[attr-defined]
            if getattr(reduce, "__module__", "") != "torch.multiprocessing.reductions"
        }
        reducers[np.ndarray] = self._reduce_array
        if (torch := sys.modules.get("torch")) and hasattr(torch, "nn"):
            reducers[torch.Tensor] = reducers[torch.nn.Parameter] = self._reduce_tensor
        if jax_array := getattr(sys.modules.get("jax._src.array"), "ArrayImpl", None):
            reducers[jax_array] = self._reduce_jax
        pickler.dispatch_table = reducers
        return pickler

    def finish(self) -> list[Any]:
        if self._tensors:
            pickled_tensors.add_all(self._tensors, self._add_entry)
        parts: list[bytes | int] = []
        small: list[Any] = []
        for chunk in self._chunks:
            if memoryview(chunk).nbytes < LARGE_CHUNK:
                small.append(chunk)
            else:
                parts += b"".join(small), self._add_entry(memoryview(chunk), False)
                small = []
        return [[*parts, b"".join(small)], self._buffers, self._recipes]

    def _is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= LARGE_BUFFER:
            self._buffers.append(self._add_entry(raw, False))
        return raw.nbytes < LARGE_BUFFER

    def _recipe(self, kind: int, entry: int, array: object) -> tuple[Any, ...]:
        self._recipes.append([kind, entry, self._entries.get(id(array), [])])
        return _array, (len(self._recipes) - 1,)

    def _reduce_array(self, array: Any) -> Any:
        dtype = array.dtype
        if (
            dtype.isbuiltin != 1 and not dtypes.is_literal(dtypes.traits_of(dtype))
        ) or dtype.hasobject:
            return array.__reduce__()
        with suppress(TypeError):
            if array.flags.fnc:
                return self._recipe(TRANSPOSED, self._add_entry(array.T, False), array)
            outside = self._entries.get(id(array))
            entry = outside[0] if outside else self._add_entry(array, False)
            return self._recipe(AS_IT_IS, entry, array)
        return array.__reduce__()

    def _reduce_jax(self, array: Any) -> Any:
        with suppress(TypeError):
            entry = self._add_entry(array, True)
            return self._recipe(WEAK if array.weak_type else AS_IT_IS, entry, array)
        return array.__reduce__()

    def _reduce_tensor(self, tensor: Any) -> Any:
        if not pickled_tensors.is_dense(tensor):
            return tensor.__reduce_ex__(5)
        reduced = self._recipe(TENSOR, -1, tensor)
        self._tensors.append((tensor, self._recipes[-1]))
        if pickled_tensors.is_parameter(tensor) and vars(tensor):
            return *reduced, vars(tensor), None, None, _set_attributes
        return reduced


class _IdentifyingPickler(pickle.Pickler):
    numbers: dict[int, int]

    def persistent_id(self, value: object) -> int | None:
        return self.numbers.get(id(value))


def dump(values: list[object], add_entry: AddEntry, arrays: Sequence[object]) -> list[Any]:
    """Pickles the values, and returns the stream in the form that the skeleton holds.

    `arrays` are the message's entries so far.
    """
    writer = _Writer(add_entry, arrays)
    writer.pickler().dump(values)
    return writer.finish()


def find_culprit(values: list[object]) -> object:
    """Returns the first value, or item of a list or tuple, that cannot be pickled, or None."""
    pickler = _Writer(lambda array, may_tie: 0, []).pickler()
    for value in values:
        for item in value if type(value) in (list, tuple) else [value]:  # type: ignore[attr-defined]
            try:
                pickler.dump(item)
            except Exception as error:
                reraise_interrupt(error)
                return item
    return None


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[memoryview]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or next(self._chunks, self._rest)
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size


class _Unpickler(pickle.Unpickler):
    made: list[object]

    def persistent_load(self, number: int) -> object:
        return self.made[number]

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name == _array.__name__:
            return self.made.__getitem__
        return super().find_class(module, name)


def load(stream: list[Any], arrays: list[Any], filled: Container[int]) -> list[object]:
    """Returns the stream's values.

    An item of `arrays` that the stream holds too is replaced by the stream's object, unless it is
    one of the target's `filled` arrays.
    """
    parts, buffers, recipes = stream
    file: Any
    if len(parts) == 1:
        file = io.BytesIO(parts[0])
    else:
        chunks = [memoryview(arrays[part] if type(part) is int else part) for part in parts]
        file = io.BufferedReader(_Chunks(iter(chunks)))
    unpickler = _Unpickler(file, buffers=[memoryview(arrays[entry]) for entry in buffers])
    unpickler.made = [_follow(recipe, arrays, filled) for recipe in recipes]
    for recipe, made in zip(recipes, unpickler.made, strict=True):
        for entry in recipe[2]:
            if entry not in filled:
                arrays[entry] = made
    values: list[object] = unpickler.load()
    return values


def _follow(recipe: list[Any], arrays: list[Any], filled: Container[int]) -> object:
    kind, entry, outside, *details = recipe
    for twin in outside:
        if twin in filled:
            return pickled_tensors.adopt(arrays[twin], *details) if details else arrays[twin]
    if kind == TENSOR:
        return pickled_tensors.make(arrays[entry], *details)
    if kind == WEAK:
        return frameworks.weaken(arrays[entry])
    return arrays[entry].T if kind == TRANSPOSED else arrays[entry]
