"""The processes of one peer, and the orders that they take."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

from benchmarks.harness.peers import ROOT

PATIENCE = 120  # seconds for any one step


class TeamError(Exception):
    pass


class Team:
    def __init__(self, peer, cores):
        """`cores` has a set for each process."""
        self._folder = tempfile.TemporaryDirectory(prefix="pinwire-bench-")
        self._log = Path(self._folder.name, "log")
        self._processes, self._controls = [], {}
        with self._guarded(), socket.socket(socket.AF_UNIX) as door:
            door.bind(os.path.join(self._folder.name, "control"))
            door.listen()
            self._launch(peer, len(cores))
            self._admit(door, len(cores))
            for index, control in self._controls.items():
                control.send((peer.link, cores[index]))
            self._finish()

    def run(self, entry, count):
        with self._guarded():
            self._tell((entry.work, count, entry.arguments))
            replies = [reply for reply in self._finish() if reply]
        return {name: max(reply[name] for reply in replies) for name in replies[0]}

    def close(self):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._tell(None)
            for process in self._processes:
                process.wait(10)
        self._kill()

    def _launch(self, peer, size):
        worker = [peer.python, "-m", "benchmarks.harness.worker", self._folder.name]
        if peer.launcher:
            commands = [[peer.program(peer.launcher[0]), *peer.launcher[1:], *worker]]
        else:
            commands = [[*worker, str(index)] for index in range(size)]
        variables = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **dict(peer.variables)}
        if peer.environment not in (None, "release"):
            # the MPIs bring a newer libfabric than the one that pinwire is given
            variables = variables | {"LD_LIBRARY_PATH": ""}
        with self._log.open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            for command in commands:
                process = subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, **streams)
                self._processes.append(process)

    def _admit(self, door, size):
        deadline = time.monotonic() + PATIENCE
        while len(self._controls) < size:
            if wait([door], 0.1):
                control = Connection(door.accept()[0].detach())
                self._controls[control.recv()] = control
            elif time.monotonic() > deadline or any(p.poll() is not None for p in self._processes):
                raise TimeoutError("its processes did not start")

    def _tell(self, message):
        for control in self._controls.values():
            control.send(message)

    def _finish(self):
        """Holds the processes' meetings until all are done, and returns their replies."""
        while True:
            kinds, values = zip(*self._hear(), strict=True)
            if "meet" not in kinds:
                return values
            self._tell((time.monotonic(), values))

    def _hear(self):
        heard = {}
        while waiting := [control for control in self._controls.values() if control not in heard]:
            ready = wait(waiting, PATIENCE)
            if not ready:
                raise TimeoutError(f"no answer in {PATIENCE} s")
            heard.update((control, control.recv()) for control in ready)
        return [heard[self._controls[index]] for index in sorted(self._controls)]

    @contextlib.contextmanager
    def _guarded(self):
        try:
            yield
        except BaseException as error:
            output = self._log.read_text(errors="replace") if self._log.exists() else ""
            self._kill()
            if isinstance(error, OSError | EOFError):
                raise TeamError(f"{str(error) or 'a process ended'}\n{output[-4000:]}") from None
            raise

    def _kill(self):
        for process in self._processes:
            process.terminate()  # which an MPI launcher passes on
        for process in self._processes:
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        for control in self._controls.values():
            control.close()
        self._folder.cleanup()
