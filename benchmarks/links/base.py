"""One process's side of a pair."""

import os
import time


class Link:
    """A subclass that moves arrays has `send(array)` and `recv_into(array)`; one that moves
    objects has `send_object(obj)` and `recv_object()`.
    """

    def __init__(self, index, folder, meet):
        self.rank, self.first = index % 2, index % 2 == 0
        self.folder = folder
        self._index, self._meet = index, meet

    def open(self):
        pass

    def close(self):
        pass

    def path(self, name):
        """A file name that this pair alone uses."""
        return os.path.join(self.folder, f"{name}-{self._index // 2}")

    def barrier(self):
        """Sleeps until every process of the team is here, and returns when that was."""
        return self._meet(None)[0]

    def exchange(self, value):
        """A barrier that returns the partner's value."""
        return self._meet(value)[1][self._index ^ 1]

    def timed(self, loop, operations):
        """Runs `loop` in all processes at once.

        They share a starting time, so that waiting for a core counts.
        """
        start = self.barrier()
        loop()
        elapsed = time.monotonic() - start
        self.barrier()  # checking bytes must not slow a process that is still being timed
        return {"seconds": elapsed / operations, "elapsed": elapsed}

    def echo(self, array, count, lead):
        send, recv_into = self.send, self.recv_into
        if lead:
            for _ in range(count):
                send(array)
                recv_into(array)
        else:
            for _ in range(count):
                recv_into(array)
                send(array)

    def echo_object(self, obj, count, lead):
        """Returns the last object received."""
        send, recv = self.send_object, self.recv_object
        if lead:
            for _ in range(count):
                send(obj)
                obj = recv()
        else:
            for _ in range(count):
                obj = recv()
                send(obj)
        return obj
