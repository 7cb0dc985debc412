"""mpi4py, on whichever MPI its environment has."""

from contextlib import contextmanager

import mpi4py
import numpy as np

from benchmarks.links.base import Link

mpi4py.rc.thread_level = "single"  # spares MPI its locks

from mpi4py import MPI  # noqa: E402
from mpi4py.util import pkl5  # noqa: E402


class Mpi(Link):
    """Persistent requests are its fastest idiom. `plain` uses the usual calls in their place."""

    def open(self):
        self.comm, self.other = MPI.COMM_WORLD, 1 - self.rank
        self.pkl5 = pkl5.Intracomm(self.comm)

    def send(self, array):
        self.comm.Send(array, self.other)

    def recv_into(self, array):
        self.comm.Recv(array, self.other)

    def echo(self, array, count, lead, plain=False):
        comm, other = self.comm, self.other
        if plain:
            one, two = (comm.Send, comm.Recv) if lead else (comm.Recv, comm.Send)
            for _ in range(count):
                one(array, other)
                two(array, other)
            return
        send, recv = comm.Send_init(array, other), comm.Recv_init(array, other)
        one, two = (send, recv) if lead else (recv, send)
        for _ in range(count):
            one.Start()
            one.Wait()
            two.Start()
            two.Wait()
        send.Free()
        recv.Free()

    def echo_object(self, obj, count, lead, out_of_band=False):
        comm = self.pkl5 if out_of_band else self.comm
        send, recv, other = comm.send, comm.recv, self.other
        if lead:
            for _ in range(count):
                send(obj, other)
                obj = recv(None, other)
        else:
            for _ in range(count):
                obj = recv(None, other)
                send(obj, other)
        return obj

    def bursts(self, arrays, answer, count, plain=False):
        comm, other, wait_all = self.comm, self.other, MPI.Request.Waitall
        settle = comm.Recv if self.first else comm.Send
        if plain:
            post = comm.Isend if self.first else comm.Irecv
            for _ in range(count):
                wait_all([post(array, other) for array in arrays])
                settle(answer, other)
            return
        prepare = comm.Send_init if self.first else comm.Recv_init
        # Startall may start them in any order, so each has a tag of its own.
        requests = [prepare(array, other, tag) for tag, array in enumerate(arrays)]
        for _ in range(count):
            MPI.Prequest.Startall(requests)
            wait_all(requests)
            settle(answer, other)
        for request in requests:
            request.Free()

    @contextmanager
    def reader(self, shape, shared, rows, local_rows):
        count, size = shape
        if shared:
            window = MPI.Win.Allocate(count * size if self.first else 0, comm=self.comm)
        if shared and self.first:
            array = np.frombuffer(window.tomemory(), np.uint8).reshape(shape)
        else:
            array = np.empty(shape, np.uint8)
        if not shared:
            window = MPI.Win.Create(array if self.first else None, comm=self.comm)
        block = MPI.BYTE.Create_contiguous(size)
        theirs, ours = (
            block.Create_indexed_block(1, index.tolist()).Commit() for index in (rows, local_rows)
        )

        def read():
            if not self.first:
                window.Get((array, 1, ours), self.other, (0, 1, theirs))
                window.Flush(self.other)
            self.comm.Barrier()  # in which the owner makes progress, where MPI needs that

        window.Lock_all(MPI.MODE_NOCHECK)
        yield array, read
        window.Unlock_all()
        for handle in theirs, ours, block, window:
            handle.Free()
