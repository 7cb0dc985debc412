"""Keys, arrays as keys, and what is refused."""

import array
import mmap
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from support.pages import PAGE, address_of

from pinwire._memory.rcache.cache import DmaBuf, RegistrationCache, Span


def registered(key, **options):
    """What `register` is given for a key."""
    with RegistrationCache(lambda key: key, id, monitor="none", **options) as cache:
        return cache.acquire(key).handle


def test_keys_are_values():
    keys = [Span(1, 2), Span(1, 3), DmaBuf(3, 0, 2, 1), DmaBuf(4, 0, 2, 1)]
    copies = pickle.loads(pickle.dumps(keys))
    assert [keys.index(copy) for copy in copies] == [0, 1, 2, 3]
    assert len({*keys, *copies, Span(np.uint64(1), length=np.int8(2))}) == 4
    assert [eval(repr(key)) for key in keys] == keys
    with pytest.raises(AttributeError):
        keys[0].length = 0


def test_spans_round_outward_and_dma_bufs_do_not():
    assert registered(Span(PAGE - 1, 2)) == Span(0, 2 * PAGE)
    assert registered(Span(PAGE, PAGE)) == Span(PAGE, PAGE)
    assert registered(Span(2**63 + 5, 1), page_size=2**21) == Span(2**63, 2**21)
    assert registered(DmaBuf(3, 5, 7, PAGE)) == DmaBuf(3, 5, 7, PAGE)


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: Span(PAGE, 0), ValueError, "empty"),
        (lambda: Span(PAGE, -1), ValueError, "length must not be negative"),
        (lambda: Span(-1, 1), ValueError, "address must not be negative"),
        (lambda: Span(2**64 - 1, 2), ValueError, "wrap"),
        (lambda: Span(0, 2**70), ValueError, "wrap"),
        (lambda: Span(2**64 - 9, 2), ValueError, "rounded to pages.*wraps"),
        (lambda: Span(1.0, 1), TypeError, "address must be an integer, not float"),
        (lambda: DmaBuf(3, 0, 0, PAGE), ValueError, "empty"),
        (lambda: DmaBuf(-1, 0, 1, PAGE), ValueError, "fd must not be negative"),
        (lambda: DmaBuf(2**31, 0, 1, PAGE), ValueError, "fd 2147483648 is too large"),
        (lambda: DmaBuf(3, -1, 1, PAGE), ValueError, "offset must not be negative"),
        (lambda: DmaBuf(3, 2**63, 1, 2**63), ValueError, "wrap"),
        (lambda: np.empty((3, 0)), ValueError, "empty"),
        (lambda: b"", ValueError, "empty"),
        (lambda: (PAGE, 1), TypeError, "a Span, a DmaBuf or an array, not tuple"),
        (lambda: None, TypeError, "not NoneType"),
        (lambda: np.float32(1), TypeError, "not float32"),
        (lambda: np.array([None]), TypeError, "cannot register.*object"),
    ],
)
def test_a_bad_key_is_refused(make, error, text):
    with pytest.raises(error, match=text):
        registered(make())


@given(basic_indices((4, 5, 6), allow_newaxis=True), st.booleans())
def test_a_strided_array_covers_its_whole_extent(index, transposed):
    offsets = np.arange(0, 480, 4, dtype=np.int32).reshape(4, 5, 6)  # each holds its own
    view = offsets[index].T if transposed else offsets[index]
    if view.ndim and view.size:
        low, high = int(view.min()), int(view.max()) + 4
        assert registered(view, page_size=1) == Span(offsets.ctypes.data + low, high - low)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda memory: memory,
        memoryview,
        lambda memory: np.broadcast_to(np.frombuffer(memory, "u1"), (3, 64)),
        lambda memory: np.ma.array(np.frombuffer(memory)),
    ],
)
@pytest.mark.parametrize(
    "make", [bytearray, lambda n: mmap.mmap(-1, n), lambda n: array.array("B", bytes(n))]
)
def test_any_buffer_is_a_key(make, wrap):
    memory = make(64)
    assert registered(wrap(memory), page_size=1) == Span(address_of(memory), 64)


def test_a_tensor_is_a_key():
    import torch

    tensor = torch.zeros(4, 4, dtype=torch.complex64)
    assert registered(tensor.conj()[1:, 1], page_size=1) == Span(tensor.data_ptr() + 40, 72)
