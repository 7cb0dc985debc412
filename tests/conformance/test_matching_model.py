"""Random programs give the same matches as two plain lists."""

import itertools
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.payloads import LARGE, MEDIUM, TINY
from support.peers import PATIENCE

import pinwire

HIGH = 1 << 95
TAGS = [0, 1, HIGH | 1]


def one_step(name, *choices):
    return [(name, *arguments) for arguments in itertools.product(*choices)]


SELECTORS = list(itertools.product([None, *TAGS], [None, None, None, 1, HIGH]))
SENDS = one_step("send", TAGS, [TINY, TINY, MEDIUM, LARGE], [False, True])
RECEIVES = one_step("receive", SELECTORS)
OTHERS = [
    one_step("probe", SELECTORS, [False, True, True]),
    one_step("cancel_send", range(3)),
    one_step("cancel_receive", range(3)),
    one_step("end_claim", range(3), ["recv", "discard", "drop"]),
]
# Sends and receives come in bursts, so that each of the two queues builds up.
bursts = st.one_of(
    *(st.lists(st.sampled_from(steps), min_size=3, max_size=6) for steps in (SENDS, RECEIVES)),
    st.lists(st.one_of(*map(st.sampled_from, OTHERS)), min_size=2, max_size=6),
)


@dataclass(eq=False)
class Sent:
    number: int
    tag: int
    data: bytes
    waits: bool
    request: pinwire.Request


def matches(selector, tag):
    wanted, mask = selector
    return wanted is None or not (wanted ^ tag) & (-1 if mask is None else mask)


class Model:
    """Takes each step on a connection and on lists, without waiting unless it has to."""

    def __init__(self, sender, receiver):
        self.sender, self.receiver = sender, receiver
        self.queued, self.posted, self.claimed, self.matched = [], [], [], []
        self.count = 0

    def send(self, tag, size, sync):
        self.count += 1
        data = bytes([self.count]) * size
        request = self.sender.isend(data, tag, sync=sync)
        self.arrive(Sent(self.count, tag, data, sync or size == LARGE, request))

    def arrive(self, sent):
        for entry in self.posted:
            if matches(entry[0], sent.tag):
                self.posted.remove(entry)
                self.matched.append((entry[1], sent))
                return
        self.queued = sorted([*self.queued, sent], key=lambda sent: sent.number)

    def oldest(self, selector):
        return next((sent for sent in self.queued if matches(selector, sent.tag)), None)

    def receive(self, selector):
        request = self.receiver.irecv(selector[0], mask=selector[1])
        if sent := self.oldest(selector):
            self.queued.remove(sent)
            self.matched.append((request, sent))
        else:
            self.posted.append((selector, request))

    def probe(self, selector, claim):
        sent = self.oldest(selector)
        timeout = PATIENCE if sent else 0
        found = self.receiver.probe(selector[0], mask=selector[1], claim=claim, timeout=timeout)
        if sent is None:
            assert found is None
            return
        assert (found.tag, found.nbytes) == (sent.tag, len(sent.data))
        if claim:
            self.queued.remove(sent)
            self.claimed.append((found, sent))

    def cancel_send(self, pick):
        if waiting := [sent for sent in self.queued if sent.waits]:
            sent = waiting[pick % len(waiting)]
            self.queued.remove(sent)
            assert sent.request.cancel()
            if self.sender.transport != "shm":  # the receiver has to hear of it
                self.receiver.on("echo", bool)
                self.sender.call("echo", timeout=PATIENCE)

    def cancel_receive(self, pick):
        if self.posted:
            _, request = self.posted.pop(pick % len(self.posted))
            assert request.cancel()
            with pytest.raises(pinwire.CancelledError):
                request.wait()

    def end_claim(self, pick, how):
        if not self.claimed:
            return
        message, sent = self.claimed.pop(pick % len(self.claimed))
        if how == "drop":
            self.check_matches()  # or it could overtake a message that is on its way
            del message
            self.arrive(sent)
            return
        if how == "recv":
            assert message.recv(timeout=PATIENCE) == sent.data
        else:
            message.discard()
        sent.request.wait(PATIENCE)

    def check_matches(self):
        while self.matched:
            request, sent = self.matched.pop()
            assert request.wait(PATIENCE) == sent.data
            assert request.status.tag == sent.tag
            sent.request.wait(PATIENCE)

    def finish(self):
        while self.claimed:
            self.end_claim(0, "drop")
        self.check_matches()
        assert not any(sent.request.done() for sent in self.queued if sent.waits)
        while self.posted:
            self.cancel_receive(0)
        self.sender.isend(b"the end")
        for sent in self.queued:
            assert self.receiver.recv(timeout=PATIENCE) == sent.data
        assert self.receiver.recv(timeout=PATIENCE) == b"the end"


@settings(max_examples=30)
@given(program=st.lists(bursts, min_size=6, max_size=14), room=st.sampled_from([None, 0, 50_000]))
def test_matching_agrees_with_a_model(wire, program, room):
    with ExitStack() as stack:
        ends = wire.pair(max_queued_bytes=room)
        for end in ends:
            stack.callback(end._abort)
        model = Model(*ends)
        for name, *arguments in itertools.chain(*program):
            getattr(model, name)(*arguments)
        model.finish()
