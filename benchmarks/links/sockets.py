"""The peers that go through a Unix socket."""

from multiprocessing.connection import Client, Listener

from benchmarks.links.base import Link


class Pipe(Link):
    """The class and the kind of socket that multiprocessing.Pipe() gives."""

    def open(self):
        if self.first:
            with Listener(self.path("pipe")) as listener:
                self.barrier()
                self.conn = conn = listener.accept()
        else:
            self.barrier()
            self.conn = conn = Client(self.path("pipe"))
        self.send, self.recv_into = conn.send_bytes, conn.recv_bytes_into
        self.send_object, self.recv_object = conn.send, conn.recv


class Zmq(Link):
    def open(self):
        import zmq

        self.context = zmq.Context()
        self.socket = self.join(self.context.socket(zmq.PAIR), "zmq")
        self.recv_into = self.socket.recv_into

    def close(self):
        self.context.destroy(linger=0)

    def join(self, socket, name):
        address = f"ipc://{self.path(name)}"
        if self.first:
            socket.bind(address)
        self.barrier()
        if not self.first:
            socket.connect(address)
        return socket

    def send(self, array):
        self.socket.send(array, copy=array.nbytes < self.socket.copy_threshold)
