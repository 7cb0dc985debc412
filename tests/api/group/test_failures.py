"""Deaths, timeouts, interrupts and closing, and `shrink` after each."""

import os
import signal
import time

import numpy as np
import pytest
from support import hosts, jobs
from support.peers import PATIENCE, eventually, in_thread
from support.sanitizer import EMULATION
from support.stage import Flag, shared

import pinwire

LAYOUTS = [4, "4 sockets", "aabb"]


def raises(kind, ranks, call, *args, **keywords):
    with pytest.raises(kind) as caught:
        call(*args, **keywords)
    assert caught.value.ranks == ranks, caught.value


def await_fault(group):
    """Until the news comes from another host, a late rank can finish with what was sent before."""
    comm = group._member.comm
    assert eventually(lambda: (fault := comm.known_fault()) and fault[2] == comm.finished + 1)


@pytest.mark.parametrize("victim", [0, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_survivors_of_a_death_name_it_and_shrink(cleanup, layout, victim):
    def check(group):
        group.barrier()
        if group.rank == victim:
            jobs.die()
        with pytest.raises(pinwire.PeerLostError, match=f"rank {victim} died") as caught:
            group.allreduce(np.ones(100_000))
        assert caught.value.ranks == (victim,)
        raises(pinwire.PeerLostError, (victim,), group.ibarrier().wait)
        with group.shrink() as smaller:
            assert group.shrink() is smaller
            group.close()
            assert smaller.allgather(group.rank) == [rank for rank in range(4) if rank != victim]
            assert (smaller.allreduce(np.ones(100_000)) == 3).all()

    jobs.run(cleanup, layout, check, killed=[victim])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_death_shows_while_other_ranks_are_late(cleanup, layout):
    noticed = Flag()

    def check(group):
        group.barrier()
        if group.rank == 3:
            jobs.die()
        if group.rank != 0:
            noticed.wait()
        raises(pinwire.PeerLostError, (3,), group.barrier, timeout=None)
        noticed.set()
        group.shrink().barrier()  # so that nobody leaves before all have seen the cause

    jobs.run(cleanup, layout, check, killed=[3])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_second_death_during_shrink(cleanup, layout):
    def check(group):
        first = group.rank
        if first == 2:
            jobs.die()
        with pytest.raises(pinwire.PeerLostError):
            group.barrier()
        if first == 0:  # it leads the agreement, which cannot end without it
            eventually(lambda: group._member._agreement)
            jobs.die()
        assert group.shrink().allgather(first) == [1, 3]

    jobs.run(cleanup, layout, check, killed=[0, 2])


@pytest.mark.parametrize("late", [0, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_late_rank_is_named_and_then_dropped(cleanup, layout, late):
    shrunk, refused = Flag(), Flag()

    def check(group):
        if group.rank == late:
            shrunk.wait()
            raises(pinwire.GroupTimeoutError, (late,), group.barrier)
            with pytest.raises(pinwire.ClosedError, match="without this rank"):
                group.shrink()
            refused.set()
            return
        timeout = (0.5 + 30 * (group.rank != 1)) * EMULATION
        raises(pinwire.GroupTimeoutError, (late,), group.barrier, timeout=timeout)
        with group.shrink(timeout=0.7 * EMULATION) as smaller:
            assert smaller.allgather(group.rank) == [rank for rank in range(4) if rank != late]
            shrunk.set()
            refused.wait()

    jobs.run(cleanup, layout, check)


@pytest.mark.parametrize("layout", [3, "3 sockets", "abb"])
def test_a_stopped_rank_is_late_and_learns_that_it_was_dropped(cleanup, layout):
    pid, left = shared(1, np.int64), [Flag(), Flag(), Flag()]

    def check(group):
        group.barrier()
        if group.rank == 1:
            pid[0] = os.getpid()
            os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(pinwire.ClosedError):
                group.shrink()
            return
        raises(pinwire.GroupTimeoutError, (1,), group.barrier, timeout=0.5 * EMULATION)
        with group.shrink(timeout=0.5 * EMULATION) as smaller:
            assert smaller.allgather(group.rank) == [0, 2]
        group.close()
        left[group.rank].set()

    job = jobs.start(cleanup, layout, check)
    assert eventually(lambda: left[0].is_set() and left[2].is_set())
    os.kill(int(pid[0]), signal.SIGCONT)
    job.finish()


@pytest.mark.parametrize("layout", [3, "3 sockets"])
def test_a_posted_call_does_not_outlive_shrink(cleanup, layout):
    shrunk, refused = [Flag(), Flag()], Flag()

    def check(group):
        array = np.ones(3)
        if group.rank == 2:
            shrunk[0].wait(), shrunk[1].wait()
            await_fault(group)
            with pytest.raises(pinwire.PeerLostError, match="by calling shrink"):
                group.allreduce(array)
            refused.set()
            return
        request = group.iallreduce(array, timeout=None)
        with group.shrink(timeout=0.3 * EMULATION):
            assert request.done()
            shrunk[group.rank].set()
            refused.wait()
        with pytest.raises(pinwire.PinwireError, match="use the group that shrink returned"):
            group.barrier()
        assert (array == 1).all()

    jobs.run(cleanup, layout, check)


def test_a_connection_to_a_rank_that_has_shrunk_and_closed_says_so(cleanup):
    closed = Flag()

    def check(group):
        with group.shrink() as again:
            if group.rank == 1:
                group.close()
                closed.set()
            else:
                closed.wait()
                raises(pinwire.PeerClosedError, (1,), group.connection, 1)
            again.barrier()

    jobs.run(cleanup, 2, check)


def test_only_the_larger_side_of_a_partition_shrinks(cleanup):
    cut, ended = Flag(), Flag()

    def check(group):
        group.barrier()
        if group.rank == 0:
            time.sleep(0.1)
            hosts.run("ip address flush dev wire")
            cut.set()
        cut.wait()
        raises(pinwire.PeerLostError, (1,) if group.rank == 0 else (0,), group.barrier)
        if group.rank == 0:
            raises(pinwire.GroupTimeoutError, (1, 2), group.shrink, timeout=0.5)
            ended.set()
        else:
            assert group.shrink(timeout=0.5).allgather(group.rank) == [1, 2]
            ended.wait()

    jobs.run(cleanup, "abb", check, peer_timeout=1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_close_fails_only_later_collectives(cleanup, layout):
    def check(world):
        for closer in range(4):
            with world.split(0) as group:
                data = group.broadcast_into(np.full(300_000, group.rank), root=closer)
                if group.rank != closer:
                    assert (data == closer).all()
                    raises(pinwire.PeerClosedError, (closer,), group.barrier)
                    assert group.shrink().size == 3
            with pytest.raises(pinwire.ClosedError):
                group.barrier()

    jobs.run(cleanup, layout, check)


@pytest.mark.parametrize("layout", [2, "2 sockets"])
def test_leaving_by_an_exception_is_a_loss(cleanup, layout):
    def check(group):
        if group.rank == 0:
            raises(pinwire.PeerLostError, (1,), group.barrier)
            return
        with pytest.raises(KeyError), group:
            raise KeyError

    jobs.run(cleanup, layout, check)


@pytest.mark.parametrize("layout", [3, "3 sockets"])
def test_an_interrupt_ends_a_collective_and_tells_the_others(cleanup, layout):
    interrupted = Flag()

    def check(group):
        if group.rank == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            with pytest.raises(KeyboardInterrupt):
                group.allreduce(np.ones(10), timeout=None)
            with pytest.raises(pinwire.PinwireError, match="rank 0 gave up"):
                group.barrier()
            interrupted.set()
        else:
            if group.rank == 2:
                interrupted.wait()
                await_fault(group)
            raises(pinwire.PeerLostError, (0,), group.allreduce, np.ones(10))
        assert (group.shrink().allreduce(np.ones(10)) == 3).all()

    jobs.run(cleanup, layout, check)


@pytest.mark.parametrize("layout", [2, "2 sockets"])
def test_a_close_ends_the_calls_that_are_waiting(cleanup, layout):
    closed = Flag()

    def check(world):
        blocked, posted = world.split(0), world.split(0)
        if world.rank == 1:
            closed.wait()
            return
        waiting, request = in_thread(blocked.barrier), posted.iallreduce(np.ones(4))
        assert eventually(lambda: blocked._executor.calls)
        blocked.close()
        posted.close()
        assert isinstance(waiting.exception(PATIENCE), pinwire.ClosedError)
        with pytest.raises(pinwire.ClosedError):
            request.wait()
        closed.set()

    jobs.run(cleanup, layout, check)


def test_a_blocking_call_behind_a_posted_one_keeps_its_timeout(cleanup):
    done = Flag()

    def check(group):
        if group.rank == 1:
            done.wait()
            return
        request = group.ibarrier(timeout=None)
        raises(pinwire.GroupTimeoutError, (1,), group.barrier, timeout=0.1)
        raises(pinwire.GroupTimeoutError, (1,), request.wait)
        done.set()

    jobs.run(cleanup, 2, check)


@pytest.mark.parametrize("seed", range(4))
def test_no_rank_crashes_whatever_a_peer_writes_into_the_segment(cleanup, seed):
    finished = [Flag(), Flag()]

    def scribble(group):
        """Keeps the round numbers plausible, or the others would only wait."""
        fd, rng = group._member.mesh.file.fd, np.random.default_rng(seed)
        slots = (2 << 20) + 4096 + np.arange(3) * group.stats()["shared_bytes"]
        while not (finished[0].is_set() and finished[1].is_set()):
            part = rng.choice([4, 36, 132, 164, 4096, 4096 + (512 << 10)])
            garbage = rng.choice([0, 1, 2, 255, rng.integers(256)], rng.integers(1, 28)).astype(
                "u1"
            )
            os.pwrite(fd, garbage, int(rng.choice(slots) + part + rng.integers(8)))
            time.sleep(0.0002)

    def check(group):
        if group.rank == 2:
            in_thread(scribble, group)
        big, end = pinwire.empty(90_000), time.monotonic() + 2
        calls = [
            lambda: group.allreduce(big, "max", timeout=0.2),
            lambda: group.allgather({"a": np.ones(20_000), "b": "text"}, timeout=0.2),
            lambda: group.alltoall_into(big, np.empty_like(big), timeout=0.2),
        ]
        with pytest.raises((pinwire.PinwireError, MemoryError, AssertionError)):
            while True:
                for call in calls:
                    call()
                assert time.monotonic() < end
        if group.rank < 2:
            finished[group.rank].set()

    jobs.run(cleanup, 3, check, max_message_bytes="64 MiB")
