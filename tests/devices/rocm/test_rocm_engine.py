"""The engine's copies."""

import mmap

import numpy as np
import pytest
from support.doubles import Double, isolated
from support.peers import Child
from support.rocm_engine import BOUNCE_SIZE, DOWNLOAD, NEEDS_BOUNCE, UPLOAD, WITHIN, Engine
from support.rocm_user import User

from pinwire import PinwireError

DATA = np.random.default_rng(0).integers(256, size=8192, dtype=np.uint8)
HOST = DATA.ctypes.data


@pytest.mark.parametrize("same", [False, True])
@isolated
def test_the_bounce_buffer_is_copied_later_and_other_host_memory_at_once(same):
    double = Double("rocm", same_pin_address=same)
    engine, user = Engine("rocm:1"), User(1)
    address = user.allocate(200)
    engine.bounced[-100:] = DATA[:100]
    engine.copy(UPLOAD, address, engine.bounce + BOUNCE_SIZE - 100, 100)
    engine.copy(UPLOAD, address + 100, HOST + 100, 100)
    assert (double.count("queued"), double.count("hsa_memory_copy")) == (1, 1)
    engine.finish()
    assert user.read(address, 200) == engine.read(address, 200) == DATA[:200].tobytes()
    assert (double.count("uploaded"), double.count("downloaded")) == (200, 200)


@isolated
def test_rows_may_run_backwards_repeat_join_or_be_empty():
    double, engine, user = Double("rocm"), Engine(), User()
    first, second = user.allocate(100), user.allocate(100)
    engine.copy(UPLOAD, first, HOST, 10, 10, 10, 10)
    assert double.count("copies") == 1
    engine.copy(WITHIN, second + 90, first, 10, 10, -10, 10)
    engine.finish()
    engine.copy(UPLOAD, second, HOST + 500, 2, 10, 10, 0)
    engine.copy(WITHIN, second, first, 0, 3, 1, 1)
    engine.copy(WITHIN, second, first, 3, 0)
    engine.finish()
    expected = DATA[:100].reshape(10, 10)[::-1].copy()
    expected[:, :2] = DATA[500:502]
    assert user.read(second, 100) == expected.tobytes()


@isolated
def test_a_run_may_span_allocations_but_not_leave_them():
    double, engine, user = Double("rocm"), Engine(), User()
    low, high, other = user.allocate(4096), user.allocate(4096), user.allocate(8000)
    engine.copy(UPLOAD, low, HOST, 8192)
    engine.copy(WITHIN, other, low + 100, 8000)
    engine.finish()
    assert user.read(other, 8000) == DATA[100:8100].tobytes()
    user.free(high)
    with pytest.raises(PinwireError, match="INVALID_ALLOCATION"):
        engine.copy(WITHIN, other, low, 4097)
    assert double.count("queued") == 0


@isolated
def test_many_copies_wait_seldom_and_then_create_nothing():
    double, engine, user = Double("rocm"), Engine(), User()
    source, target = user.allocate(20_480), user.allocate(20_480)
    data = np.random.default_rng(3).bytes(20_480)
    user.write(source, data)
    for _ in range(2):
        engine.copy(WITHIN, target + 20_479, source, 1, 20_480, -1, 1)
        engine.finish()
    assert user.read(target, 20_480) == data[::-1]
    assert (double.count("syncs"), double.count("hsa_signal_create")) == (2 * 20, 1024)


@pytest.mark.parametrize("divided", ["source", "target"])
@isolated
def test_copies_that_lie_end_to_end_are_joined_within_their_allocations(divided):
    double, engine, user = Double("rocm"), Engine(), User()
    low, high, whole = user.allocate(4096), user.allocate(4096), user.allocate(8192)
    source, target = (low, whole) if divided == "source" else (whole, low)
    engine.copy(UPLOAD, source, HOST, 8192)
    before = double.count("syncs")
    for offset in range(0, 8192, 2):
        engine.copy(WITHIN, target + offset, source + offset, 2)
    engine.finish()
    assert (double.count("hsa_amd_memory_async_copy"), double.count("syncs") - before) == (2, 1)
    halves = user.read(target, 4096) + user.read(target + 4096, 4096)
    assert high == low + 4096 and halves == DATA.tobytes()


@pytest.mark.parametrize("nth", [1, 2])
@isolated
def test_a_copy_that_was_kept_back_reports_its_failure_and_leaves_nothing(nth):
    double, engine, user = Double("rocm"), Engine(), User()
    source, target = user.allocate(100), user.allocate(100)
    double.fail("hsa_amd_memory_async_copy", 0x1000, nth=nth)
    with pytest.raises(PinwireError, match="hsa_amd_memory_async_copy failed"):
        engine.copy(WITHIN, target, source, 1, 2, 2, 2)
        engine.finish()
    assert double.count("queued") == 0
    engine.finish()
    assert double.count("copies") == nth - 1


@isolated
def test_no_copy_outlasts_a_failure():
    double, engine, user = Double("rocm"), Engine(), User()
    source, target = user.allocate(100), user.allocate(100)
    engine.copy(WITHIN, target, source, 1, 10, 2, 2)
    double.fail("hsa_signal_wait_scacquire", 1, nth=5)
    with pytest.raises(PinwireError, match="hsa_amd_memory_async_copy failed on rocm:0"):
        engine.finish()
    assert (double.count("queued"), double.count("copies")) == (0, 9)
    user.write(source, b"again")
    assert engine.read(source, 5) == b"again"


@isolated
def test_memory_that_cannot_be_locked_asks_for_the_bounce_buffer():
    Double("rocm", refuse_read_only=True)
    engine, source = Engine(), np.frombuffer(mmap.mmap(-1, 64, prot=mmap.PROT_READ), np.uint8)
    with pytest.raises(PinwireError, match="hsa_memory_copy"):
        engine.copy(UPLOAD, User().allocate(64), source.ctypes.data, 64)
    assert engine.meaning == NEEDS_BOUNCE


@isolated
def test_a_dropped_engine_ends_its_copies_and_frees_all():
    double, engine = Double("rocm"), Engine()
    engine.copy(DOWNLOAD, engine.bounce, User().allocate(64), 64)
    del engine
    assert [double.count(name) for name in ("queued", "signals", "pins")] == [0, 0, 0]


@isolated
def test_a_forked_child_reaches_no_driver():
    double, engine = Double("rocm"), Engine()
    allocation = engine.backend.find(User().allocate(64))
    engine.copy(DOWNLOAD, engine.bounce, allocation.base, 64)

    def child():
        before = double.count("calls") - double.count("hsa_status_string")
        for use in (
            engine.finish,
            lambda: engine.read(allocation.base, 1),
            lambda: engine.open(bytes(32), 1),
        ):
            with pytest.raises(PinwireError, match="forked child"):
                use()
        engine.close(allocation.base)
        assert not engine.is_current(allocation)
        assert double.count("calls") - double.count("hsa_status_string") == before

    Child(child).finish()
    assert engine.is_current(allocation)
