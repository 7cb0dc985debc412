"""A send that finds no credit."""

import numpy as np
import pytest
from support import rogue as r
from support.peers import PATIENCE, eventually
from support.rogue import CONTROL, Rogue, note
from support.stage import MIB, pattern

WANT, LOST = 16, 3


@pytest.mark.parametrize("ending", ["finished", "cancelled", "timed out"])
def test_a_receive_that_has_ended_is_not_waited_for(wire, ending):
    near, far = wire.pair(max_queued_bytes="100k")
    near.send(bytes(60_000), 1)
    if ending == "finished":
        request = far.irecv(2)
        near.send(None, 2)
        request.wait(PATIENCE)
    elif ending == "cancelled":
        assert far.irecv(2).cancel()
    else:
        with pytest.raises(TimeoutError):
            far.recv(2, timeout=0.01)

    def is_refused_at_once():
        with pytest.raises(TimeoutError) as caught:
            near.send(bytes(60_000), 2, timeout=0)
        return "queue is full" in str(caught.value)

    assert eventually(is_refused_at_once, 5)  # the progress thread may still be leaving


def test_a_control_frame_that_it_comes_upon_is_acted_on(wire):
    """Nobody waits, and the frame calls no thread. Only acting on it shows that it is wrong."""
    with Rogue(wire.listen()) as peer:
        peer.victim.isend(pattern(MIB))
        peer.write(CONTROL, note(WANT))
        peer.victim.isend(np.zeros(300 * MIB, np.uint8))  # more than the peer's queue
        assert eventually(lambda: peer.memory[r.PEER_STATE] == LOST, 5)
