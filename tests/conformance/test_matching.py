"""Tags, masks, and the order of the two queues."""

import numpy as np
import pytest
from support.payloads import LARGE, MEDIUM, TINY, every_size, noise, same
from support.peers import PATIENCE

import pinwire

TAGS = [0, 1, 2**31, 2**32, 2**63 - 1, 2**63, 2**64 - 1, 2**64, 2**95, 2**96 - 1]


@every_size
def test_a_tag_arrives_whole(wire, size):
    a, b = wire.pair()
    sends = [a.isend(noise(size, seed), tag) for seed, tag in enumerate(TAGS)]
    target = np.empty(size, np.uint8)
    for seed, tag in reversed(list(enumerate(TAGS))):
        status = b.recv_into(target, tag)
        assert (status.tag, status.nbytes) == (tag, size)
        assert same(target, noise(size, seed))
    assert pinwire.wait_all(sends) == [None] * len(TAGS)
    assert [send.status.tag for send in sends] == TAGS


@pytest.mark.parametrize("posted_first", [False, True])
def test_each_of_the_96_bits_tells_tags_apart(wire, posted_first):
    a, b = wire.pair()
    bits = range(96)
    for mask_of in (lambda bit: None, lambda bit: 1 << bit):
        if posted_first:
            receives = [b.irecv(1 << bit, mask=mask_of(bit)) for bit in reversed(bits)]
        for bit in bits:
            a.send(bytes([bit]), 1 << bit)
        if not posted_first:
            assert b.probe(1 << 95, timeout=PATIENCE)
            receives = [b.irecv(1 << bit, mask=mask_of(bit)) for bit in reversed(bits)]
        assert pinwire.wait_all(receives) == [bytes([bit]) for bit in reversed(bits)]


def test_a_mask_compares_only_its_ones(wire):
    a, b = wire.pair()
    for tag in (0x1A, 0x2B, 0x2C, 0x3C):
        a.send(bytes([tag]), tag)
    assert b.recv(0x2F, mask=0xF0) == b"\x2b"
    assert b.recv(0xFC, mask=0x0F) == b"\x2c"
    assert b.recv(0x77, mask=0) == b"\x1a"
    assert b.recv(None, mask=0xFF) == b"\x3c"


def test_the_default_tag_is_0_and_0_is_no_wildcard(wire):
    a, b = wire.pair()
    a.send(b"five", 5)
    a.send(b"default")
    assert b.recv(0) == b"default"
    assert b.recv() == b"five"


@pytest.mark.parametrize("posted_first", [False, True])
def test_messages_of_mixed_sizes_keep_their_order(wire, posted_first):
    a, b = wire.pair()
    sent = [noise(size, seed) for seed, size in enumerate([LARGE, TINY, MEDIUM, 0, LARGE] * 3)]
    receives = [b.irecv() for _ in sent] if posted_first else []
    sends = [a.isend(array, tag % 3, sync=tag % 4 == 1) for tag, array in enumerate(sent)]
    got = pinwire.wait_all(receives) or [b.recv() for _ in sent]
    assert all(map(same, got, sent))
    pinwire.wait_all(sends)


@every_size
def test_a_message_takes_the_oldest_matching_receive(wire, size):
    a, b = wire.pair()
    other = b.irecv(8)
    receives = [b.irecv(7), b.irecv(), b.irecv(7), b.irecv(3, mask=3), b.irecv(7)]
    for seed, receive in enumerate(receives):
        a.send(noise(size, seed), 7)
        assert same(receive.wait(PATIENCE), noise(size, seed))
    assert not other.done()


@every_size
def test_a_receive_takes_the_oldest_matching_message(wire, size):
    a, b = wire.pair()
    for seed, tag in enumerate([1, 2, 1, 3, 2]):
        a.isend(noise(size, seed), tag)
    assert same(b.recv(3), noise(size, 3))
    assert same(b.recv(2, mask=2), noise(size, 1))
    assert same(b.recv(1), noise(size, 0))
    assert same(b.recv(), noise(size, 2))
    assert same(b.recv(), noise(size, 4))


def test_each_direction_has_its_own_queues(wire):
    a, b = wire.pair()
    a.send(b"from a", 1)
    b.send(b"from b", 1)
    assert (a.recv(1), b.recv(1)) == (b"from b", b"from a")


def test_thousands_of_tags_are_found_in_any_order(wire):
    a, b = wire.pair()
    tags = [index << (index % 80) for index in range(1, 6000, 2)]
    for tag in tags:
        a.send(str(tag).encode(), tag)
    for index in np.random.default_rng(0).permutation(len(tags)):
        assert int(b.recv(tags[index])) == tags[index]
    assert not b.poll()
