"""Arrays of `pinwire.empty` and `pinwire.Pool` in an item that is put with `copy=False`."""

from typing import Any

import numpy as np

from pinwire._memory.host import allocation
from pinwire._queue.items import cells

MAX_LOANS = 250  # in one item; a message on a socket carries at most 253 descriptors
MAX_BORROWED = 8192  # in one process, each of which takes two of its 65,530 mappings


def span_of(array: Any) -> tuple[int, int, int]:
    """The address of an array's first item, and the bounds of its memory."""
    start: int = array.__array_interface__["data"][0]
    reaches = [(length - 1) * step for length, step in zip(array.shape, array.strides, strict=True)]
    low = start + sum(reach for reach in reaches if reach < 0)
    return start, low, start + sum(reach for reach in reaches if reach > 0) + array.itemsize


class Loans:
    """The cells that one item lends."""

    def __init__(self) -> None:
        self.made: list[cells.CellLoan] = []
        self._numbers: dict[int, int] = {}  # by the cell's address
        self._held: list[object] = []  # so that no address comes to mean another cell

    def place_of(self, array: Any) -> tuple[int, int] | None:
        """Returns the number of the array's cell and its offset there, or None to copy it."""
        start, low, high = span_of(array)
        base, size = allocation.find(low) or (0, 0)
        if not array.size or high > base + size:
            return None
        if base not in self._numbers:
            if len(self.made) == MAX_LOANS or (loan := cells.lend(base)) is None:
                return None
            self._numbers[base] = len(self.made)
            self.made.append(loan)
            self._held.append(array)
        return self._numbers[base], start - base


def array_in(
    memory: Any,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: Any,
    writable: bool,
) -> Any:
    array = np.ndarray(shape, dtype, memory, offset, strides)
    array.flags.writeable = writable
    return array


def view_of(cell: cells.ArenaMapping, *layout: Any) -> object:
    view = array_in(cell, *layout)
    return view if cells.count_borrowed() <= MAX_BORROWED else view.copy("K")
