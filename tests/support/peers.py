"""Real processes and threads for the far end of a connection."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time
import uuid
from concurrent.futures import Future

import pinwire
from support import sanitizer

PATIENCE = 30 * sanitizer.SLOWDOWN  # seconds; only a test that is failing waits this long
ANY_PORT, KEY = "tcp://127.0.0.1:0", b"the tests' key"


def unique_address():
    return f"shm://test-{uuid.uuid4().hex}"


def eventually(test, seconds=PATIENCE):
    """Polls until `test()` is true, and returns its last value."""
    end = time.monotonic() + seconds
    while not (value := test()) and time.monotonic() < end:
        time.sleep(0.002)
    return value


def in_thread(function, *args, **keywords):
    """Returns a future of the call."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def fork_in_c():
    """Forks behind the interpreter's back, as a C library might.

    The child would inherit another Python thread's request for the GIL, and wait for ever to
    hand it over. So this is for a process with no other, such as a new `Child`.
    """
    assert threading.active_count() == 1
    return ctypes.PyDLL(None).fork()


def stop_process(pid, seconds):
    """Stops a child, and waits that long for all its threads to stop.

    A thread in munmap cannot, while it waits for the memory monitor, which has stopped.
    """
    os.kill(pid, signal.SIGSTOP)
    how, end = os.WSTOPPED | os.WEXITED | os.WNOWAIT | os.WNOHANG, time.monotonic() + seconds
    while not os.waitid(os.P_PID, pid, how) and time.monotonic() < end:
        time.sleep(0.0001)


class Child:
    """A forked process. Its function may assert, and `finish` fails if it did."""

    def __init__(self, function, *args):
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=function, args=args)
        self._process.start()
        self.pid = self._process.pid

    def finish(self, exitcode=0, timeout=PATIENCE):
        self._process.join(timeout)
        assert self._process.exitcode == exitcode

    def signal(self, number):
        os.kill(self.pid, number)

    def stop(self):
        stop_process(self.pid, 5)

    def resume(self):
        self.signal(signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.join()

    def dispose(self):
        self.kill()
        self._process.close()


class Wire:
    """Makes connections of one transport and settings, and ends whatever a test leaves open."""

    def __init__(self, cleanup, transport="shm", **options):
        self._cleanup, self.transport, self.options = cleanup, transport, options
        if transport != "shm":
            self.options = {"transport": transport, "authkey": KEY} | options

    def listen(self, **options):
        address = unique_address() if self.transport == "shm" else ANY_PORT
        listener = pinwire.listen(address, **self.options | options)
        return self._cleanup.enter_context(listener)

    def pair(self, far=None, **options):
        """Two ends in this process. `far` overrides options for the second."""
        with self.listen(**options) as listener:
            second = pinwire.connect(listener.address, **self.options | options | (far or {}))
            return self.own(listener.accept(PATIENCE)), self.own(second)

    def spawn(self, function, *args, far=None, **options):
        """Runs `function(conn, *args)` in a child, and returns our end and the child."""

        def run():
            with pinwire.connect(listener.address, **self.options | options | (far or {})) as conn:
                function(conn, *args)

        with self.listen(**options) as listener:
            child = self.fork(run)
            return self.own(listener.accept(PATIENCE)), child

    def fork(self, function, *args):
        child = Child(function, *args)
        self._cleanup.callback(child.dispose)
        return child

    def own(self, conn):
        self._cleanup.callback(conn._abort)
        return conn
