"""Ranks that differ, and arguments that are refused: nobody hangs or gets wrong values."""

import threading

import numpy as np
import pytest
from support import jobs
from support.peers import PATIENCE, eventually, in_thread
from support.stage import Flag

import pinwire

LAYOUTS = [3, "3 sockets", "abab"]


def ones(shape=4, dtype="f4"):
    return np.ones(shape, dtype)


# The commonest call, that of rank 1, and words of the error. Each takes the group and a target.
DIFFERENCES = [
    (lambda g, a: g.allreduce(a), lambda g, a: g.barrier(), "rank 1 called barrier()"),
    (lambda g, a: g.allreduce(a), lambda g, a: g.allreduce(a, "max"), '(4,), "max")'),
    (lambda g, a: g.allreduce(a), lambda g, a: g.allreduce(a.view("i4")), "allreduce(int32"),
    (lambda g, a: g.allreduce(a), lambda g, a: g.allreduce(a.reshape(2, 2)), "shape (2, 2)"),
    (lambda g, a: g.allreduce(a), lambda g, a: g.allreduce(ones(10**6)), "shape (1000000,)"),
    (lambda g, a: g.allreduce(ones(10**6)), lambda g, a: g.allreduce(a[:0]), "shape (0,)"),
    (lambda g, a: g.allreduce({"w": a}), lambda g, a: g.allreduce({"b": a}), "a key"),
    (lambda g, a: g.broadcast_into(a), lambda g, a: g.broadcast_into(a, root=1), "root=1"),
    (lambda g, a: g.broadcast(a), lambda g, a: g.broadcast_into(a), "called broadcast(root=0)"),
    (lambda g, a: g.reduce(a), lambda g, a: g.ireduce(a, root=2).wait(), "root=2"),
    (lambda g, a: g.gather(1), lambda g, a: g.alltoall([1] * g.size), "called alltoall()"),
    (lambda g, a: g.allgather(1), lambda g, a: g.split(0), "called split()"),
    (
        lambda g, a: g.alltoall_into([a] * g.size, [ones() for _ in range(g.size)]),
        lambda g, a: g.alltoall_into([ones(5)] * g.size, [ones() for _ in range(g.size)]),
        "rank 1 sends float32 of shape (5,) to rank 0, which expects float32 of shape (4,)",
    ),
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_rank_is_told_who_called_what(cleanup, layout):
    def check(world):
        for usual, odd, words in DIFFERENCES:
            with world.split(0) as group:
                target = np.full(4, group.rank, "f4")
                with pytest.raises(pinwire.MismatchError) as caught:
                    (odd if group.rank == 1 else usual)(group, target)
                assert words in str(caught.value)
                assert caught.value.ranks == (1,)
                assert (target == group.rank).all()
                with pytest.raises(pinwire.MismatchError, match="refused until shrink"):
                    group.barrier()
        with world.split(0) as group:
            with pytest.raises(pinwire.MismatchError):
                group.allreduce(ones(group.rank + 1))
            with group.shrink() as mended:
                assert mended.allgather(group.rank) == list(range(world.size))

    jobs.run(cleanup, layout, check)


def read_only():
    array = ones()
    array.flags.writeable = False
    return array


REFUSED = [
    (lambda g: g.allreduce(ones(), "total"), ValueError, "op must be one of sum, avg"),
    (lambda g: g.allreduce(ones(), np.add), TypeError, "op must be a str"),
    (lambda g: g.allreduce(ones(), "band"), TypeError, "float32, which 'band' does not suit"),
    (lambda g: g.allreduce(ones(4, "i4"), "avg"), TypeError, "int32, which 'avg' does not suit"),
    (lambda g: g.allreduce(ones(4, "c8"), "max"), TypeError, "complex64, which 'max'"),
    (lambda g: g.allreduce(ones(4, "?")), TypeError, "bool, which 'sum' does not suit"),
    (lambda g: g.allreduce(np.array(["a"])), TypeError, "<U1, which 'sum' does not suit"),
    (lambda g: g.iallreduce(read_only()), ValueError, "arrays: it is a read-only ndarray"),
    (lambda g: g.allreduce({"a": [ones(), 1.5]}), TypeError, r'arrays\["a"\]\[1\]: it is a float'),
    (lambda g: g.allreduce(iter([ones()])), TypeError, "Make a list of it"),
    (lambda g: g.allreduce(ones(), out=ones(5)), ValueError, "out must have the keys, dtypes"),
    (lambda g: g.reduce(ones(), root=g.size), ValueError, "root must be a rank from 0 to"),
    (lambda g: g.broadcast(1, root=0.0), TypeError, "root must be an integer"),
    (lambda g: g.reduce_scatter(ones(7), ones(2)), ValueError, r"shapes \(7,\) and \(2,\)"),
    (lambda g: g.allgather_into(ones(), ones((g.size, 4), "f8")), ValueError, "the dtype of array"),
    (lambda g: g.allgather_into(ones(), [ones()]), ValueError, "an item for each of the"),
    (lambda g: g.alltoall_into(ones(7), ones(7)), ValueError, "first axis is a multiple"),
    (lambda g: g.alltoall_into(ones(g.size), [None] * g.size), TypeError, r"outs\[0\]"),
    (lambda g: g.allreduce(np.float32(1)), TypeError, "Put a number in an array"),
    (lambda g: g.broadcast_into({"rate": 0.1}), TypeError, "For plain values, use broadcast"),
    (lambda g: g.alltoall("abc"), TypeError, "objs must be a list"),
    (lambda g: g.allgather(object()), TypeError, "cannot send obj"),
    (lambda g: g.barrier(timeout=-1), ValueError, "timeout must be 0 or more"),
    (lambda g: g.split(1.5), TypeError, "color must be an integer"),
]


@pytest.mark.parametrize("layout", [3, "2 sockets"])
def test_a_call_that_all_ranks_refuse_breaks_nothing(cleanup, layout):
    def check(group):
        for call, kind, words in REFUSED:
            with pytest.raises(kind, match=words):
                call(group)
            assert (group.allreduce(ones(), " SUM ") == group.size).all()

    jobs.run(cleanup, layout, check)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_rank_that_refuses_its_arguments_leaves_nobody_waiting(cleanup, layout):
    told = Flag()

    def check(group):
        if group.rank == 2:
            with pytest.raises(ValueError, match="read-only"):
                group.allreduce(read_only())
            told.wait()
            return
        with pytest.raises(pinwire.MismatchError, match="rank 2 refused") as caught:
            group.allreduce(ones())
        assert caught.value.ranks == (2,)
        told.set()

    jobs.run(cleanup, layout, check)


def test_a_second_thread_is_refused_and_the_first_goes_on(cleanup):
    refused = Flag()

    def check(group):
        if group.rank == 1:
            refused.wait()
            assert (group.allreduce(ones()) == 2).all()
            return
        first = in_thread(group.allreduce, ones())
        assert eventually(lambda: group.stats()["sleeps"])
        for call in group.barrier, group.ibarrier, group.shrink, lambda: group.split(1.5):
            with pytest.raises(pinwire.PinwireError, match="another thread"):
                call()
        refused.set()
        assert (first.result(PATIENCE) == 2).all()

    jobs.run(cleanup, 2, check)


def test_threads_with_groups_of_their_own_run_at_once(cleanup):
    def add_up(group, sums):
        sums.append([group.allreduce(np.array([turn]))[0] for turn in range(200)])

    def check(world):
        sums = []
        threads = [threading.Thread(target=add_up, args=(world.split(0), sums)) for _ in range(3)]
        for thread in threads[:: 1 if world.rank else -1]:
            thread.start()
        for thread in threads:
            thread.join()
        assert sums == [list(range(0, 400, 2))] * 3

    jobs.run(cleanup, 2, check)


def test_an_object_that_one_rank_cannot_hold_breaks_the_group(cleanup):
    def check(group):
        with pytest.raises(pinwire.PinwireError) as caught:
            group.broadcast(np.zeros(1 << 20))
        kind = pinwire.LimitError if group.rank else pinwire.PeerLostError
        assert type(caught.value) is kind

    jobs.run(cleanup, 2, check, max_message_bytes="1 MiB")
