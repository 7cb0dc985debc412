"""Caps on memory and time, and children that cannot outlive their run."""

import ctypes
import faulthandler
import multiprocessing
import resource
import signal

GIB = 1 << 30
PR_SET_PDEATHSIG = 1
_forking = multiprocessing.get_context("fork")
_prctl = ctypes.CDLL(None).prctl


def cap(seconds, address_space=8 * GIB):
    """Children inherit the cap on memory. At the deadline this prints its stack and dies."""
    if address_space:
        resource.setrlimit(resource.RLIMIT_AS, (address_space, address_space))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(int(seconds))


def die_with_parent():
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def fork(function, *args):
    """Runs `function(pipe, *args)` in a child. Returns the process and our end of the pipe."""

    def run():
        die_with_parent()
        ours.close()
        function(theirs, *args)

    ours, theirs = _forking.Pipe()
    process = _forking.Process(target=run, daemon=True)
    process.start()
    theirs.close()
    return process, ours
