"""pinwire, with its default options or those in PINWIRE_* variables."""

import functools
import os
from contextlib import contextmanager

import numpy as np

import pinwire
from benchmarks.links.base import Link


class Pinwire(Link):
    def open(self):
        self.conn = conn = self.connect()
        self.send, self.recv_into = conn.send, conn.recv_into
        self.send_object, self.recv_object = conn.send, conn.recv
        self._pool = functools.cache(lambda size: pinwire.Pool(size, "uint8", 2))

    def close(self):
        self.conn.close()

    def connect(self, **options):
        address = f"shm://{self.path('pinwire')}"
        if self.first:
            with pinwire.listen(address, **options) as listener:
                self.barrier()
                return listener.accept()
        self.barrier()
        return pinwire.connect(address, **options)

    def echo(self, array, count, lead, persistent=False):
        if not persistent:
            super().echo(array, count, lead)
            return
        send, recv = self.conn.send_init(array), self.conn.recv_init(array)
        one, two = (send, recv) if lead else (recv, send)
        for _ in range(count):
            one.run()
            two.run()

    def bursts(self, arrays, answer, count, persistent=False):
        conn, wait_all = self.conn, pinwire.wait_all
        if persistent:
            prepare = conn.send_init if self.first else conn.recv_init
            settle = conn.recv_into if self.first else conn.send
            transfers = [prepare(array, tag) for tag, array in enumerate(arrays)]
            for _ in range(count):
                wait_all(pinwire.start_all(transfers))
                settle(answer)
            return
        if self.first:
            post, settle = conn.isend, conn.recv_into
        else:
            post, settle = conn.irecv_into, conn.send
        for _ in range(count):
            wait_all([post(array) for array in arrays])
            settle(answer)

    def copy_model(self, tensors):
        if self.first:
            self.conn.send(tensors)
        else:
            self.conn.recv_into(tensors)

    def prepare_model(self, tensors):
        return (self.conn.send_init if self.first else self.conn.recv_init)(tensors).run

    def hand_over(self, size, count):
        get, send, recv = self._pool(size).get, self.conn.send, self.conn.recv
        if self.first:
            for _ in range(count):
                send(get(), copy=False)
                recv()
        else:
            for _ in range(count):
                recv()
                send(get(), copy=False)

    def swap_shared(self, size, write, read):
        array = self._pool(size).get()
        write(array)
        self.conn.send(array, copy=False)
        read(self.conn.recv())

    def allocate(self, shape, shared):
        return (pinwire.empty if shared else np.empty)(shape, np.uint8)

    @contextmanager
    def window(self, array, conn=None):
        """The first process exposes its array, and the second gets the remote window."""
        conn = conn or self.conn
        if self.first:
            with conn.expose(array, writable=True) as window:
                self.exchange(window.key)
                yield None
                self.barrier()
        else:
            yield conn.open_window(self.exchange(None))
            self.barrier()

    @contextmanager
    def reader(self, shape, shared, rows, local_rows):
        array = self.allocate(shape, shared and self.first)
        with self.window(array) as remote:
            yield array, lambda: remote and remote.read(array, rows, local_rows)


class PinwireSocket(Pinwire):
    transport = "socket"

    def connect(self, **options):
        options["transport"] = self.transport
        if self.first:
            key = os.urandom(32)
            with pinwire.listen("tcp://127.0.0.1:0", authkey=key, **options) as listener:
                self.exchange((listener.address, key))
                return listener.accept()
        address, key = self.exchange(None)
        return pinwire.connect(address, authkey=key, **options)
