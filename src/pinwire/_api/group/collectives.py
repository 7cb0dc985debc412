"""A group's blocking collectives. A call takes under a microsecond, so this is compiled."""

import cython
from cython.cimports.pinwire._coll import call
from cython.cimports.pinwire._coll.executor import DEFAULT


@cython.cclass
class Collectives:
    def barrier(self, *, timeout: object = DEFAULT) -> None:
        """Returns once every rank has called it."""
        self.run(call.BARRIER, None, None, None, None, timeout)

    def allreduce(
        self, arrays: object, op: object = "sum", *, out: object = None, timeout: object = DEFAULT
    ) -> object:
        """Combines an array, or a structure of arrays, over all ranks. Returns `out`, or `arrays`.

        Without `out` it works in place. `op` is sum, avg, prod, min, max, band, bor or bxor.
        """
        return self.run(call.ALLREDUCE, arrays, out, op, None, timeout)

    def reduce(
        self,
        arrays: object,
        op: object = "sum",
        *,
        root: object = 0,
        out: object = None,
        timeout: object = DEFAULT,
    ) -> object:
        """Like `allreduce`, but only the rank `root` gets the result."""
        return self.run(call.REDUCE, arrays, out, op, root, timeout)

    def reduce_scatter(
        self, array: object, out: object, op: object = "sum", *, timeout: object = DEFAULT
    ) -> object:
        """Combines `array` over all ranks. `out` gets this rank's share of the first axis."""
        return self.run(call.REDUCE_SCATTER, array, out, op, None, timeout)

    def broadcast(
        self, obj: object = None, *, root: object = 0, timeout: object = DEFAULT
    ) -> object:
        """Returns the root's object on every rank."""
        return self.run(call.BROADCAST, obj, None, None, root, timeout)

    def broadcast_into(
        self, arrays: object, *, root: object = 0, timeout: object = DEFAULT
    ) -> object:
        """Fills an array, or the arrays of a structure, with the root's. Returns `arrays`."""
        return self.run(call.BROADCAST_INTO, arrays, None, None, root, timeout)

    def allgather(self, obj: object, *, timeout: object = DEFAULT) -> object:
        """Returns a list of every rank's object."""
        return self.run(call.ALLGATHER, obj, None, None, None, timeout)

    def allgather_into(self, array: object, out: object, *, timeout: object = DEFAULT) -> object:
        """Fills `out`, a list or one array with a share for each rank, with every rank's array."""
        return self.run(call.ALLGATHER_INTO, array, out, None, None, timeout)

    def gather(self, obj: object, *, root: object = 0, timeout: object = DEFAULT) -> object:
        """Returns a list of every rank's object on the root, and None on the others."""
        return self.run(call.GATHER, obj, None, None, root, timeout)

    def scatter(
        self, objs: object = None, *, root: object = 0, timeout: object = DEFAULT
    ) -> object:
        """Returns this rank's item of the root's list."""
        return self.run(call.SCATTER, objs, None, None, root, timeout)

    def alltoall(self, objs: object, *, timeout: object = DEFAULT) -> object:
        """Sends `objs[r]` to each rank r, and returns a list of what each sent to this one."""
        return self.run(call.ALLTOALL, objs, None, None, None, timeout)

    def alltoall_into(self, arrays: object, outs: object, *, timeout: object = DEFAULT) -> object:
        """Sends `arrays[r]` to each rank r, and fills `outs[r]` from it. Returns `outs`.

        Either may be one array, with an equal share of its first axis for each rank.
        """
        return self.run(call.ALLTOALL_INTO, arrays, outs, None, None, timeout)

    def _exchange_for_split(self, obj: object, timeout: object) -> object:
        return self.run(call.SPLIT, obj, None, None, None, timeout)

    def run(
        self,
        kind: cython.int,
        first: object,
        second: object,
        op: object,
        root: object,
        timeout: object,
    ) -> object:
        executor = self._executor
        if executor is None:
            raise self._closed_error()
        ending = executor.run(kind, first, second, op, root, timeout)
        if ending:
            raise self._error(ending, kind)
        return executor.result()
