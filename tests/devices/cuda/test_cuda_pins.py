"""Pins that overlap each other and the application's."""

import mmap
import random

import numpy as np
import pytest
from cuda.bindings import driver as cu
from support.cuda_user import User
from support.doubles import Double, isolated

from pinwire import PinwireError
from pinwire._memory.device.backends import backend_for
from pinwire.memory import open_domain

PAGE, PAGES = mmap.PAGESIZE, 32


def pages(**keywords):
    array = np.frombuffer(mmap.mmap(-1, PAGES * PAGE, mmap.MAP_PRIVATE, **keywords), np.uint8)
    return array, array.ctypes.data


def is_pinned(address):
    kind = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    return not cu.cuPointerGetAttribute(kind, address)[0]


@isolated
def test_pins_from_two_devices_overlap_in_any_order():
    double, (_array, base), dice, held = Double("cuda"), pages(), random.Random(1), []
    for _ in range(200):
        if len(held) > dice.randrange(6):
            backend, pin = held.pop(dice.randrange(len(held)))
            backend.unpin(pin)
        else:
            low, high = sorted(dice.sample(range(PAGES + 1), 2))
            backend = backend_for(f"cuda:{dice.randrange(2)}")
            held.append((backend, pin := backend.pin(base + low * PAGE, (high - low) * PAGE)))
            assert pin.device_address == pin.address == base + low * PAGE
        for _, pin in held:
            assert all(map(is_pinned, range(pin.address, pin.address + pin.length, PAGE)))
        assert held or double.count("pins") == 0
    for backend, pin in held:
        backend.unpin(pin)
    assert double.count("pins") == 0


@pytest.mark.parametrize("by_page", [0, 1])
@isolated
def test_the_applications_pins_are_left_alone(by_page):
    double, user, (_array, base) = Double("cuda", pins_conflict_by_page=by_page), User(), pages()
    backend = backend_for("cuda")
    theirs = {base: 2 * PAGE, base + 5 * PAGE + 100: PAGE, base + 20 * PAGE + 7: 1}
    for address, length in theirs.items():
        user.pin(address, length)
    for page, count in [(0, PAGES), (1, 1), (5, 1), (6, 1), (20, 2)]:
        pin = backend.pin(base + page * PAGE, count * PAGE)
        assert pin.device_address == pin.address
        for other in set(range(page, page + count)) - {5, 20}:
            assert is_pinned(base + other * PAGE)
        backend.unpin(pin)
        assert double.count("pins") == 3
    for address in theirs:
        user.unpin(address)


@isolated
def test_a_pin_that_fails_halfway_is_undone():
    double, backend, (_array, base) = Double("cuda"), backend_for("cuda"), pages()
    middle = backend.pin(base + PAGE, PAGE)
    double.set(pinnable=3 * PAGE)
    with pytest.raises(MemoryError, match="cuMemHostRegister_v2"):
        backend.pin(base, PAGES * PAGE)
    assert double.count("pins") == 1
    backend.unpin(middle)
    assert double.count("pins") == 0


@isolated
def test_a_finaliser_may_unpin_in_the_middle_of_a_pin():
    double, backend, (_array, base) = Double("cuda"), backend_for("cuda"), pages()
    old, functions = backend.pin(base + PAGE, PAGE), backend._driver.functions
    register = functions["cuMemHostRegister_v2"]
    functions["cuMemHostRegister_v2"] = lambda *given: backend.unpin(old) or register(*given)
    new = backend.pin(base, 3 * PAGE)
    assert all(map(is_pinned, range(base, base + 3 * PAGE, PAGE)))
    backend.unpin(new)
    assert double.count("pins") == 0


@pytest.mark.parametrize("refused", [0, 1])
@isolated
def test_read_only_memory_is_pinned_where_the_device_can(refused):
    Double("cuda", no_read_only_pins=refused)
    domain, (array, base) = open_domain("cuda", cache="no"), pages(prot=mmap.PROT_READ)
    if refused:
        with pytest.raises(PinwireError, match="cuMemHostRegister_v2 failed"):
            domain.register(array)
    else:
        with domain.register(array):
            assert is_pinned(base)
    assert not is_pinned(base)


@isolated
def test_writable_memory_never_gets_a_read_only_pin():
    double, backend, (_array, base) = Double("cuda"), backend_for("cuda"), pages()
    double.fail("cuMemHostRegister_v2", 801)
    with pytest.raises(PinwireError, match="cuMemHostRegister_v2"):
        backend.pin(base, PAGE)
    assert not is_pinned(base)


@isolated
def test_regions_share_pins_and_copies_cross_them():
    double, domain, (array, base) = Double("cuda"), open_domain("cuda", cache="try"), pages()
    array[:] = np.arange(array.size) % 251
    with domain.register(array[PAGE + 5 : 3 * PAGE]), domain.register(array) as whole:
        calls = double.count("cuMemHostRegister_v2")
        assert domain.register(array[9:99]).device_address == base + 9
        assert double.count("cuMemHostRegister_v2") == calls
        assert domain.unpack_key(whole.pack_key()).device_address == base
        domain.copy(tensor := domain.allocate(array.size), array)
    assert (tensor.numpy() == array).all()
    domain.close()
    assert not any(map(is_pinned, range(base, base + array.size, PAGE)))
