"""An event for all the work on a device, where the driver has only a blocking call for that.

The call is made on the thread of `releasing`, so a timeout or Ctrl-C can end the caller's wait.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.pinwire._devices import releasing
from cython.cimports.pinwire._devices.device_wait import GRACE, Synchronize, Wait
from cython.cimports.pinwire._devices.engine import Event, Outcome, Release, outcome_of
from cython.cimports.pinwire._linux.atomics import load, store, swap
from cython.cimports.pinwire._linux.syscalls import futex_wait, futex_wake


@cython.final
@cython.cclass
class DeviceWait(Event):
    def query(self, complete: pointer[bint]) -> Outcome:
        complete[0] = load(address(self.wait.has_ended))
        return self.wait.outcome if complete[0] else outcome_of(NULL, 0)

    def __dealloc__(self) -> None:
        if self.wait != NULL:
            let_go(self.wait)


def start(backend: object, synchronize: Synchronize, context: p_void) -> Event:
    """Returns the event, or None if the device was idle.

    It gives the thread a moment, so that the call seldom covers work that the caller queues later.
    """
    event: DeviceWait = DeviceWait.__new__(DeviceWait)
    wait = event.wait = cast(pointer[Wait], calloc(1, sizeof(Wait)))
    if wait == NULL:
        raise MemoryError(f"cannot allocate an event for {backend.device}")
    wait.synchronize = synchronize
    with cython.nogil:
        releasing.later(Release(run, context), cast(p_char, wait), 0)
        futex_wait(address(wait.has_ended), 0, GRACE)
    return None if event.is_complete(backend) else event


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def run(context: p_void, base: p_char, length: uint64_t) -> cython.void:
    wait = cast(pointer[Wait], base)
    store(address(releasing.postponed), 1)
    wait.outcome = wait.synchronize(context)
    store(address(releasing.postponed), 0)
    store(address(wait.has_ended), 1)
    futex_wake(address(wait.has_ended))
    let_go(wait)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def let_go(wait: pointer[Wait]) -> cython.void:
    if swap(address(wait.is_abandoned), 1):
        free(wait)
