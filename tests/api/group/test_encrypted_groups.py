"""One rank's wish for encryption holds for every connection of its group."""

from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from support import jobs
from support.peers import PATIENCE
from support.proxy import Proxy
from support.stage import MIB

import pinwire
from pinwire._api.endpoint import open_endpoints
from pinwire._api.group import bootstrap, mesh
from pinwire._api.group.messages import Table, decode_hello


def is_in_the_clear(conn):
    return conn.transport != "shm" and "tls" not in conn.stats()


def use_collective(group):
    array = np.full(MIB, group.rank + 1.0)
    group.allreduce(array)
    assert (array == group.size * (group.size + 1) / 2).all()


def use(group):
    use_collective(group)
    for other in range(group.size):
        if other != group.rank:
            group.connection(other).isend(group.rank)
    for other in range(group.size):
        assert other == group.rank or group.connection(other).recv(timeout=PATIENCE) == other


@pytest.mark.parametrize(
    ("layout", "asking"),
    [("abbc", [0, 1, 2, 3]), ("abc", [0]), ("abbc", [2]), ("3 sockets", [1]), ("ab", [])],
)
def test_any_rank_can_demand_it(cleanup, monkeypatch, layout, asking):
    form, receive, heard = pinwire.group, bootstrap._receive, []

    def form_asking(address, rank, size, **options):
        return form(address, rank, size, encrypt=rank in asking, **options)

    def receive_noting(conn):
        message = receive(conn)
        heard.append((type(message), is_in_the_clear(conn)))
        return message

    def check(group):
        use(group)
        remote = [end for end in list(open_endpoints) if end.transport != "shm"]
        assert remote and {is_in_the_clear(end) for end in remote} == {not asking}
        assert group.stats()["encrypted"] == bool(asking)
        assert group.rank == 0 or heard[-1] == (Table, not asking)
        if 0 in asking or (group.rank and group.rank in asking):
            assert not any(was_clear for _, was_clear in heard)
        group.barrier()

    monkeypatch.setattr(pinwire, "group", form_asking)
    monkeypatch.setattr(bootstrap, "_receive", receive_noting)
    jobs.run(cleanup, layout, check)


def test_the_survivors_of_a_death_go_on_encrypted(cleanup):
    def check(group):
        group.barrier()
        if group.rank == 1:
            jobs.die()
        with pytest.raises(pinwire.PeerLostError):
            group.barrier()
            group.barrier()
        with group.shrink() as rest:
            use(rest)
            assert rest.size == 2 and not any(map(is_in_the_clear, list(open_endpoints)))
            rest.barrier()

    jobs.run(cleanup, "abc", check, killed=[1], encrypt=True)


@pytest.mark.parametrize(("size", "offset"), [(2, 2000), (3, MIB)])
def test_a_changed_record_breaks_the_group_until_it_shrinks(cleanup, monkeypatch, size, offset):
    """One bit changes in what rank 1 sends to rank 0."""
    dial, proxies = mesh.dial, []

    def dial_through_proxy(address, options, hello, is_users):
        said = decode_hello(hello)
        if (said.purpose, said.rank) == (mesh.Purpose.DATA, 1) and not proxies:
            proxies.append(Proxy(ExitStack(), SimpleNamespace(address=address)))
            address = proxies[0].address
        return dial(address, options, hello, is_users)

    def check(group):
        if group.rank == 1:
            proxies[0].flip_after(offset)  # the handshake's length depends on OpenSSL's version
        with pytest.raises(pinwire.PinwireError) as caught:
            use_collective(group)
            group.barrier()
        if group.rank == 0:
            assert caught.type is pinwire.ProtocolError and caught.match("changed on its way")
        else:
            assert caught.type is pinwire.PeerLostError and caught.value.ranks
        with group.shrink() as again:
            use(again)
            assert again.size == size and again.stats()["encrypted"]
            again.barrier()

    monkeypatch.setattr(mesh, "dial", dial_through_proxy)
    jobs.run(cleanup, f"{size} sockets", check, encrypt=True)
