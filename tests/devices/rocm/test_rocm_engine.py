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
    assert (double.count("copies"), double.count("hsa_memory_copy")) == (1, 1)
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


@pytest.mark.parametrize(
    ("variant", "switches", "calls"),
    [("", {}, 20), ("", {"no_lists": 1}, 20_480), ("rocm-no-dmabuf", {}, 20_480)],
)
@isolated
def test_many_copies_wait_once_and_take_none_of_the_drivers_events(variant, switches, calls):
    double, engine, user = Double("rocm", variant, **switches), Engine(), User()
    source, target = user.allocate(20_480), user.allocate(20_480)
    data = np.random.default_rng(3).bytes(20_480)
    user.write(source, data)
    for _ in range(2):
        engine.copy(WITHIN, target + 20_479, source, 1, 20_480, -1, 1)
        engine.finish()
    assert user.read(target, 20_480) == data[::-1]
    counts = [double.count(name) for name in ("syncs", "hsa_amd_signal_create", "driver_events")]
    assert counts == [2, calls, 0]


@pytest.mark.parametrize("no_sdma", [0, 1])
@pytest.mark.parametrize(("offset", "step", "suits"), [(0, 8, 1), (1, 8, 0), (0, 6, 0)])
@isolated
def test_aligned_rows_take_one_call(offset, step, suits, no_sdma):
    double, engine, user = Double("rocm", no_sdma=no_sdma), Engine(), User()
    first, second = user.allocate(8192), user.allocate(8192)
    engine.bounced[:4000] = DATA[:4000]
    for direction, target, source, steps in [
        (UPLOAD, first + offset, engine.bounce, (step, 4)),
        (WITHIN, second, first + offset, (8, step)),
        (DOWNLOAD, engine.bounce + 4000 + offset, second, (step, 8)),
    ]:
        engine.copy(direction, target, source, 3, 1000, *steps)
        engine.finish()
    found = engine.bounced[4000 + offset :][: 1000 * step].reshape(-1, step)
    assert np.array_equal(found[:, :3], DATA[:4000].reshape(-1, 4)[:, :3])
    assert double.count("hsa_amd_memory_async_copy_rect") == suits * (1 if no_sdma else 3)
    assert double.count("hsa_amd_memory_async_batch_copy") == (0 if suits > no_sdma else 3)


@isolated
def test_many_runs_take_few_calls():
    double, engine, user = Double("rocm"), Engine(), User()
    data = np.resize(DATA, 40_000)
    source, target = user.allocate(data.size), user.allocate(data.size)
    user.write(source, data)
    for _ in range(2):
        before = double.count("calls")
        engine.copy(WITHIN, target, source + 1, 1, 20_000, 1, 2)
        engine.finish()
    assert double.count("calls") - before <= 20_000 // 500
    assert user.read(target, 20_000) == data[1::2].tobytes()


@pytest.mark.parametrize("how", ["start", "signal"])
@isolated
def test_no_copy_outlasts_a_batch_that_fails_in_part(how):
    double, engine, user = Double("rocm"), Engine(), User()
    source, target = user.allocate(8000), user.allocate(8000)
    user.write(source, DATA[:8000])
    if how == "start":
        double.set(failing_op=3)
    else:
        double.fail("hsa_amd_signal_wait_all", 1)
    engine.copy(WITHIN, target, source + 1, 1, 4000, 1, 2)
    with pytest.raises((MemoryError, PinwireError), match="hsa_amd_memory_async_"):
        engine.finish()
    assert double.count("queued") == 0 < double.count("copies") < 4000
    double.set(failing_op=0)
    engine.copy(WITHIN, target, source + 1, 1, 4000, 1, 2)
    engine.finish()
    assert user.read(target, 4000) == DATA[1:8000:2].tobytes()


@pytest.mark.parametrize("nth", [1, 2])
@isolated
def test_a_copy_that_was_kept_back_reports_its_failure_and_leaves_nothing(nth):
    double, engine, user = Double("rocm", no_lists=True), Engine(), User()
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
    double, engine, user = Double("rocm", "rocm-no-dmabuf"), Engine(), User()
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
