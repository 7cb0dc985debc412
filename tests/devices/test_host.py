"""Pinning by mlock, checked against what the kernel says is locked."""

import errno
import random

import pytest
from support import seccomp
from support.locking import PAGE, Pages, limit_locking
from support.peers import PATIENCE, in_thread

from pinwire._devices import mlock
from pinwire._memory.device.backends import backend_for

host = backend_for("cpu")


def test_a_page_is_locked_exactly_while_some_pin_covers_it():
    pages, held, dice = Pages(12), [], random.Random(1)
    steps_before = list(mlock.lock_counts()._steps)
    for turn in range(1000):
        if held and (turn >= 990 or len(held) > 5 or dice.random() < 0.5):
            host.unpin(held.pop(dice.randrange(len(held)))[0])
        elif turn < 990:
            first, last = sorted(dice.sample(range(13), 2))
            held.append((host.pin(*pages.span(first, last)), range(first, last)))
        assert pages.locked() == sorted({page for _, covered in held for page in covered})
    assert mlock.lock_counts()._steps == steps_before


def test_threads_never_unlock_each_others_pages():
    pages = Pages(6)

    def work(first):
        for _ in range(300):
            pin = host.pin(*pages.span(first, first + 3))
            assert {first, first + 1, first + 2} <= set(pages.locked())
            host.unpin(pin)

    for future in [in_thread(work, first) for first in range(4)]:
        future.result(PATIENCE)
    assert pages.locked() == []


def test_a_finaliser_may_unpin_in_the_middle_of_a_change(monkeypatch):
    pages, search = Pages(7), mlock.bisect_right
    steps_before = list(mlock.lock_counts()._steps)
    outer, inner = host.pin(*pages.span(3, 6)), [host.pin(*pages.span(0, 2))]

    def interrupted(*args, **keywords):
        position = search(*args, **keywords)
        if inner:
            host.unpin(inner.pop())
            with pytest.raises(RuntimeError, match="interrupted other pinning"):
                host.pin(*pages.span(6, 7))
        return position

    monkeypatch.setattr(mlock, "bisect_right", interrupted)
    host.unpin(outer)
    assert pages.locked() == [] and mlock.lock_counts()._steps == steps_before


def test_new_memory_at_a_pinned_address_is_locked_and_survives_the_old_pin():
    pages = Pages(4)
    old = host.pin(*pages.span(0, 4))
    pages.remap(0, 4)
    assert pages.locked() == []
    new = host.pin(*pages.span(1, 3))
    host.unpin(old)
    assert pages.locked() == [1, 2]
    host.unpin(new)
    assert pages.locked() == []


def test_pages_beyond_a_hole_are_unlocked(wire):
    def child():
        pages = Pages(7)
        pin = host.pin(*pages.span(0, 7))
        pages.unmap(0, 1)
        pages.unmap(3, 4)
        assert pages.locked() == [1, 2, 4, 5, 6]
        host.unpin(pin)
        assert pages.locked() == []

    wire.fork(child).finish()


@pytest.mark.parametrize("spoil", [Pages.unmap, lambda pages, *span: pages.remap(*span, 0)])
def test_a_pin_that_fails_halfway_leaves_only_the_other_pins(wire, spoil):
    def child():
        pages = Pages(6)
        host.pin(*pages.span(1, 2))
        spoil(pages, 3, 4)
        with pytest.raises(ValueError, match=f"cannot lock {6 * PAGE} bytes .* not mapped"):
            host.pin(*pages.span(0, 6))
        assert pages.locked() == [1]

    wire.fork(child).finish()


def test_a_forked_child_starts_with_no_pins(wire):
    pages = Pages(4)
    inherited = host.pin(*pages.span(0, 4))

    def child():
        host.unpin(host.pin(*pages.span(0, 2)))
        assert pages.locked() == []
        host.pin(*pages.span(1, 3))
        host.unpin(inherited)
        assert pages.locked() == [1, 2]

    wire.fork(child).finish()
    assert pages.locked() == [0, 1, 2, 3]
    host.unpin(inherited)


@pytest.mark.parametrize(("most", "first"), [(4, 3), (0, 0)])
def test_a_shortage_gives_the_sizes_and_the_limit(wire, most, first):
    def child():
        limit_locking(most * PAGE)
        assert host.capabilities().max_registration == most * PAGE
        pages = Pages(8)
        if first:
            host.pin(*pages.span(0, first))
        wording = f"lock {2 * PAGE} bytes .* {first * PAGE} bytes are locked .* is {most * PAGE};"
        with pytest.raises(MemoryError, match=wording):
            host.pin(*pages.span(4, 6))
        assert pages.locked() == list(range(first))

    wire.fork(child).finish()


def test_more_than_there_is_memory_for_is_refused_before_a_page_is_touched(monkeypatch):
    monkeypatch.setattr(mlock, "headroom", lambda: (1 << 20, "in this test"))
    pages = Pages((6 << 20) // PAGE)
    with pytest.raises(MemoryError, match=f"lock {6 << 20} bytes .* {1 << 20} are left in this"):
        host.pin(*pages.span(0, pages.count))
    assert pages.locked() == []
    pages.array[:] = 1  # pages that are in memory need no more of it
    host.unpin(host.pin(*pages.span(0, pages.count)))


def test_a_sandbox_that_forbids_mlock(wire):
    def child():
        pages = Pages(1)
        seccomp.deny(errno.EPERM, "mlock", "mlock2")
        with pytest.raises(PermissionError, match="may not call mlock"):
            host.pin(*pages.span(0, 1))

    wire.fork(child).finish()
