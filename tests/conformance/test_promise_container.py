"""Promises 9 and 10: a default container is enough, and nothing is unpickled unless allowed."""

import errno

import pytest
from support import namespaces, seccomp
from support.peers import PATIENCE
from support.stage import MIB, pattern, same

import pinwire

DENIED = ["process_vm_readv", "process_vm_writev", "userfaultfd", "mlock", "pidfd_getfd", "ptrace"]


def test_a_peer_in_a_default_container_gets_and_gives_the_right_bytes(wire):
    def echo():
        seccomp.deny(errno.EPERM, *DENIED)
        with pinwire.connect(listener.address, **wire.options) as conn:
            for message in conn:
                conn.send(message)

    def contain():
        namespaces.private_dev_shm(4096)
        namespaces.as_pid_one(echo)

    listener = wire.listen()
    child = wire.fork(contain)
    with listener.accept(PATIENCE) as conn:
        for size in (8, 60_000, 5 * MIB, 5 * MIB):
            conn.send(pattern(size))
            assert same(conn.recv(), pattern(size))
    child.finish()


unpickled = []


def note_unpickling():
    unpickled.append(True)


class Tripwire:
    def __reduce__(self):
        return note_unpickling, ()


def test_nothing_is_unpickled_unless_both_ends_allow_it(wire):
    unpickled.clear()
    receiver, sender = wire.pair(far={"allow_pickle": True})
    with pytest.raises(TypeError):
        sender.send(Tripwire())
    assert not receiver.poll() and not unpickled
    receiver, sender = wire.pair(allow_pickle=True)
    sender.send(Tripwire())
    receiver.recv()
    assert unpickled
