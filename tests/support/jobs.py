"""Groups of real processes, on one host or on several.

A layout is a number of ranks on one host, "3 sockets" for ranks that are each a host of their own
over loopback, or a string such as "aab" that puts each rank in a network namespace by its letter.
"""

import ctypes
import multiprocessing
import os
import signal
import traceback

import pinwire
from support import hosts, namespaces
from support.peers import KEY, PATIENCE, Child, unique_address

_PR_SET_PDEATHSIG = 1
IN_PLACE_OF_SOCKETS = {}  # options for the ranks of a layout such as "3 sockets"


def size_of(layout):
    if isinstance(layout, int):
        return layout
    return int(layout.split()[0]) if " " in layout else len(layout)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def _build_network(letters):
    """Joins a namespace for each letter to one bridge. Returns their descriptors and addresses."""
    hosts.become_root()
    made = {}
    for letter in ["bridge", *dict.fromkeys(letters)]:
        namespaces.unshare(namespaces.NETWORK)
        made[letter] = os.open("/proc/self/ns/net", os.O_RDONLY), f"192.0.2.{len(made)}"
        hub = f"/proc/{os.getpid()}/fd/{made['bridge'][0]}"
        if letter == "bridge":
            hosts.run("ip link add hub up type bridge")
            continue
        hosts.run(f"ip link add wire up type veth peer name port-{letter} netns {hub}")
        hosts.run(f"ip address add {made[letter][1]}/24 dev wire")
        hosts.run("ip link set lo up")
        hosts.enter(made["bridge"][0])
        hosts.run(f"ip link set port-{letter} master hub up")
    return made


def start(cleanup, layout, function, killed=(), **options):
    """Runs `function(group)` in every rank. The ranks in `killed` must end by SIGKILL."""
    size, options = size_of(layout), {"timeout": PATIENCE} | options
    assert pinwire.group  # so that each rank need not import it

    def run_rank(address, rank, host):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if host is not None:
            hosts.enter(host)
        with pinwire.group(address, rank, size, **options) as group:
            function(group)

    def supervise():
        address, places = unique_address(), [None] * size
        if isinstance(layout, str) and " " in layout:
            options["transport"] = layout.split()[1].removesuffix("s")
            options.update(IN_PLACE_OF_SOCKETS)
        elif isinstance(layout, str):
            network = _build_network(layout)
            address, options["authkey"] = f"tcp://{network[layout[0]][1]}:29500", KEY
            places = [network[letter][0] for letter in layout]
        ranks = [Child(run_rank, address, rank, places[rank]) for rank in range(size)]
        for rank, child in enumerate(ranks):
            child.finish(-signal.SIGKILL if rank in killed else 0, None)

    supervisor = Child(supervise)
    cleanup.callback(supervisor.dispose)
    return supervisor


def run(cleanup, layout, function, killed=(), **options):
    start(cleanup, layout, function, killed, **options).finish()


class Team:
    """Ranks that stay up, and each call the module-level functions that `call` gives them."""

    def __init__(self, cleanup, layout, **options):
        self.size = size_of(layout)
        pipes = [multiprocessing.Pipe() for _ in range(self.size)]
        self._ends = [cleanup.enter_context(near) for near, _ in pipes]

        def serve(group):
            end = pipes[group.rank][1]
            while order := end.recv():
                try:
                    end.send((None, order[0](group, *order[1:])))
                except Exception:
                    end.send((traceback.format_exc(), None))

        start(cleanup, layout, serve, **options)
        for _, far in pipes:
            far.close()

    def call(self, function, *args):
        for end in self._ends:
            end.send((function, *args))
        answers = [end.recv() for end in self._ends]
        assert not any(error for error, _ in answers), "".join(error or "" for error, _ in answers)
        return [result for _, result in answers]
