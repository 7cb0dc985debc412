"""Two hosts on this machine: network namespaces of the test's own, joined by a veth pair."""

import ctypes
import functools
import inspect
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pinwire
from support import namespaces
from support.peers import KEY, PATIENCE, Child, Wire

NEAR, FAR = "192.0.2.1", "192.0.2.2"


def run(command):
    name, *arguments = command.split()
    program = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    assert program, f"{name} is missing: install iproute2"
    subprocess.run([program, *arguments], check=True, timeout=PATIENCE)


class Hosts:
    """For a freshly forked child, which becomes the near host. Both vanish with their processes."""

    def __init__(self, cleanup, **options):
        self.wire, self.options = Wire(cleanup), {"authkey": KEY} | options
        self._cleanup = cleanup
        become_root()
        self._far, self._near = self._new_host(), self._new_host()
        run(f"ip link add wire type veth peer name wire netns /proc/{os.getpid()}/fd/{self._far}")
        self.on_near(f"ip address add {NEAR}/24 dev wire", "ip link set wire up")
        self.on_far(f"ip address add {FAR}/24 dev wire", "ip link set wire up")

    def _new_host(self):
        namespaces.unshare(namespaces.NETWORK)
        run("ip link set lo up")
        return os.open("/proc/self/ns/net", os.O_RDONLY)

    def on_near(self, *commands):
        for command in commands:
            run(command)

    def on_far(self, *commands):
        enter(self._far)
        try:
            self.on_near(*commands)
        finally:
            enter(self._near)

    def fork(self, function, *args):
        """Runs the function in a process of the far host."""
        return self.wire.fork(lambda: (enter(self._far), function(*args)))

    def spawn(self, function, *args, **options):
        """Runs `function(conn, *args)` on the far host, and returns our end and the child."""
        options = self.options | options

        def connect():
            with pinwire.connect(listener.address, **options) as conn:
                function(conn, *args)

        with pinwire.listen(f"tcp://{NEAR}:0", **options) as listener:
            child = self.fork(connect)
            return self.wire.own(listener.accept(PATIENCE)), child

    def cut(self):
        """The far host drops what comes, without a word, and can send nothing."""
        self.on_far(f"ip address del {FAR}/24 dev wire")

    def mend(self):
        self.on_far(f"ip address add {FAR}/24 dev wire")

    def lose_packets(self):
        """A slow link with a short queue, in both directions."""
        command = "tc qdisc add dev wire root tbf rate 200mbit burst 8k limit 12k"
        self.on_near(command)
        self.on_far(command)


def retransmitted():
    """Segments that this host has sent again."""
    lines = Path("/proc/self/net/snmp").read_text().splitlines()
    names, values = (line.split() for line in lines if line.startswith("Tcp:"))
    return int(values[names.index("RetransSegs")])


def with_hosts(test):
    """Runs the test in a child. The fixture `hosts` gives options, and the test gets the hosts."""

    @functools.wraps(test)
    def outside(cleanup, hosts, **arguments):
        def inside():
            with ExitStack() as stack:
                test(hosts=Hosts(stack, **hosts), **arguments)

        child = Child(inside)
        cleanup.callback(child.dispose)
        child.finish(timeout=3 * PATIENCE)  # a whole test, with several waits of its own

    signature = inspect.signature(test)
    extra = inspect.Parameter("cleanup", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    outside.__signature__ = inspect.Signature([extra, *signature.parameters.values()])
    return outside


def become_root():
    """Of a user namespace, since `ip` would lose any other user's rights there."""
    uid, gid = os.geteuid(), os.getegid()
    if uid != 0:
        namespaces.become_unmapped()
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
        Path("/proc/self/gid_map").write_text(f"0 {gid} 1")


def enter(host):
    assert ctypes.CDLL(None).setns(host, namespaces.NETWORK) == 0
