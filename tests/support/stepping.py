"""Runs a call in a child one instruction at a time, to stop or kill it at any step of its work."""

import ctypes
import mmap
import os
import pickle
import signal
from contextlib import suppress

_TRACEME, _CONTINUE, _SINGLESTEP = 0, 7, 9
_ptrace = ctypes.CDLL(None, use_errno=True).ptrace
_ptrace.argtypes = ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p


class Stepper:
    """A step is an instruction that changes a page which the file `fd` had at the start."""

    def __init__(self, fd, prepare, call):
        self._fd, self.is_finished = fd, False
        self._results, writer = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                prepare()
                assert _ptrace(_TRACEME, 0, None, None) == 0
                pid, kill, stop = os.getpid(), os.kill, int(signal.SIGSTOP)
                kill(pid, stop)
                result = call()
                kill(pid, stop)
                os.write(writer, pickle.dumps(result))
            finally:
                os._exit(0)
        os.close(writer)
        assert self._stopped_by() == signal.SIGSTOP

    def advance(self, steps):
        """Stops the child right after that many steps, or at the end of the call."""
        with mmap.mmap(self._fd, 0) as memory:
            ranges = list(_ranges_with_pages(self._fd))
            seen = [memory[part] for part in ranges]
            while steps and not self.is_finished:
                assert _ptrace(_SINGLESTEP, self.pid, None, None) == 0
                self.is_finished = self._stopped_by() != signal.SIGTRAP
                if (found := [memory[part] for part in ranges]) != seen:
                    seen, steps = found, steps - 1

    def finish(self):
        """Lets the child go on, and returns the call's result."""
        while _ptrace(_CONTINUE, self.pid, None, None) == 0 and self._stopped_by():
            pass
        with open(self._results, "rb") as results:
            return pickle.load(results)

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        assert not self._stopped_by()
        os.close(self._results)

    def _stopped_by(self):
        status = os.waitpid(self.pid, 0)[1]
        return os.WSTOPSIG(status) if os.WIFSTOPPED(status) else 0


def _ranges_with_pages(fd):
    end = 0
    with suppress(OSError):  # no data follows
        while True:
            start = os.lseek(fd, end, os.SEEK_DATA)
            end = os.lseek(fd, start, os.SEEK_HOLE)
            yield slice(start, end)
