"""Each library's collectives of float32, as a function and its positional arguments."""

import os

from benchmarks.links.base import Link


class Pinwire(Link):
    transport = None

    def open(self):
        import pinwire

        size = len(self._meet(None)[1])
        address = f"shm://bench-{os.path.basename(self.folder)}"
        self.group = pinwire.group(address, self._index, size, transport=self.transport)
        self.rank, self.size = self.group.rank, self.group.size

    def close(self):
        self.group.close()

    def bind(self, name, source, target):
        group = self.group
        return {
            "barrier": (group.barrier,),
            "allreduce": (group.allreduce, target),
            "broadcast": (group.broadcast_into, target),
            "allgather": (group.allgather_into, source, target),
            "reduce-scatter": (group.reduce_scatter, source, target),
            "alltoall": (group.alltoall_into, source, target),
        }[name]


class PinwireSocket(Pinwire):
    transport = "socket"


class Mpi(Link):
    def open(self):
        from benchmarks.links.mpi import MPI

        self.comm, self.in_place = MPI.COMM_WORLD, MPI.IN_PLACE
        self.rank, self.size = self.comm.rank, self.comm.size

    def bind(self, name, source, target):
        comm = self.comm
        return {
            "barrier": (comm.Barrier,),
            "allreduce": (comm.Allreduce, self.in_place, target),
            "broadcast": (comm.Bcast, target),
            "allgather": (comm.Allgather, source, target),
            "reduce-scatter": (comm.Reduce_scatter_block, source, target),
            "alltoall": (comm.Alltoall, source, target),
        }[name]
