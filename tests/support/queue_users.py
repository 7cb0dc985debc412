"""What children of any start method do with queues and pipes, and what tests ask of a queue."""

import os
import signal
import time

import numpy as np

import pinwire.multiprocessing as mp
from support.peers import PATIENCE

METHODS = ("fork", "spawn", "forkserver")


def descriptor_of(queue):
    """The descriptor of the queue's shared memory."""
    segment = queue._fifo.__reduce__()[1][0]
    return segment.__reduce__()[1][0].fd


def resident(queue):
    return os.fstat(descriptor_of(queue)).st_blocks * 512


def relay(source, target):
    for item in iter(source.get, "end"):
        target.put(item)
        source.task_done()


def echo(conn):
    while (message := conn.recv()) is not None:
        conn.send(message)


def fill(array, value):
    array[...] = value


def fill_and_pass_on(method, own, passed):
    for array in own:
        fill(array, 1)
    child = mp.get_context(method).Process(target=fill, args=(passed, 2))
    child.start()
    child.join()


def keep(array):
    global kept
    kept = array


def fill_kept(value):
    fill(kept, value)


def identity(value):
    return value


def fail(text):
    raise LookupError(text)


def die_if(condition, value=None):
    if condition:
        os.kill(os.getpid(), signal.SIGKILL)
    return value


def nap(seconds):
    time.sleep(seconds)
    return os.getpid()


class CannotBePickled:
    def __reduce__(self):
        raise OverflowError("no pickle")


class CannotBeUnpickled:
    def __reduce__(self):
        return fail, ("no unpickle",)


def die_before_a_child():
    if not os.fork():
        kept.poll(2 * PATIENCE)
        os._exit(0)
    die_if(True)


def make_large_result():
    kept.put(None)
    return np.zeros(16 << 20, np.uint8)
