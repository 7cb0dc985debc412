"""What the two pools share about their workers."""

import copy
import multiprocessing
import signal
from multiprocessing.process import BaseProcess
from typing import Any

from pinwire._queue.fifo import Fifo
from pinwire.multiprocessing._process import ForkServerProcess, SpawnProcess
from pinwire.multiprocessing.queues import SimpleQueue

_PROCESSES = {"spawn": SpawnProcess, "forkserver": ForkServerProcess}

# Seconds between asking for the workers' exit codes. A sentinel is not enough: a dead worker's
# stays open for as long as a child that inherited it lives.
REAP_INTERVAL = 0.5


def own_context(given: Any) -> Any:
    """For None or a standard context, returns a copy that makes pinwire's processes and queues."""
    if given is None or given is multiprocessing:
        given = multiprocessing.get_context()
    if type(given).__module__ != "multiprocessing.context":
        return given
    context = copy.copy(given.get_context())
    context.Process = _PROCESSES.get(context.get_start_method(), context.Process)
    context.SimpleQueue = SimpleQueue
    return context


def describe_end(worker: BaseProcess) -> str:
    code = worker.exitcode
    if code is None or code >= 0:
        how = "ended" if code is None else f"exited with status {code}"
    else:
        names = {member.value: member.name for member in signal.Signals}
        how = f"was killed by {names.get(-code, f'signal {-code}')}"
    return f"the worker with pid {worker.pid} {how}"


def try_out(*fifos: Fifo) -> None:
    """Raises now if a queue can get no memory. A pool's own threads could not report that."""
    for fifo in fifos:
        fifo.send(None, 0, -1)
        fifo.receive(-1)
